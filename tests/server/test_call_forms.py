"""Which templates may be given tools."""

import jinja2.sandbox
import pytest

from pumice.server.call_forms import check_call_form
from pumice.server.errors import ApiError

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
AS_JSON = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'


def check(instructions, past_call):
    template = jinja2.sandbox.SandboxedEnvironment().from_string(
        "{% if tools %}<|system|><tools>{{ tools | tojson }}</tools>" + instructions + "{% endif %}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}" + past_call + "{% endfor %}<|end|>{% endfor %}"
    )
    check_call_form(lambda messages, tools: template.render(messages=messages, tools=tools))


@pytest.mark.parametrize(
    ("instructions", "past_call"),
    [
        ("You may call these.", ""),
        ("Results come in <tool_response>.", "{{ c | tojson }}"),
        ('Write <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>', ""),
        ("Write <function=name>\n<parameter=key>\nvalue\n</parameter>\n</function>", ""),
        ('Write <function name="name"><param name="key">value</param></function>', ""),
        ("<IMPORTANT>Use <tool_call>.</IMPORTANT>", f"<tool_call>{AS_JSON}</tool_call>"),
        ("Write <JSON> alone.", AS_JSON),
    ],
)
def test_a_form_that_is_read_or_no_form_passes(instructions, past_call):
    check(instructions, past_call)


@pytest.mark.parametrize(
    ("instructions", "past_call", "named"),
    [
        ('Write <invoke name="name"><arg name="key">value</arg></invoke>', "", "<invoke"),
        ("Write <tool_call>{name}<arg_key>{key}</arg_key></tool_call>", "", "<tool_call>"),
        ("Write [name(key=value)]", "", "name(key="),
        ("", f"[TOOL_CALLS][{AS_JSON}]", "[TOOL_CALLS]"),
        ("", f"<tool_call>{NAME}\n{ARGUMENTS}</tool_call>", "<tool_call>"),
    ],
)
def test_another_form_is_refused_by_name(instructions, past_call, named):
    with pytest.raises(ApiError) as refused:
        check(instructions, past_call)
    assert refused.value.param == "tools" and named in str(refused.value)
