"""The words with which models mark their thinking and their tool calls.

A tokenizer may have these as control tokens, which an answer's text would otherwise leave out.
"""

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
FUNCTIONS, END_FUNCTION = ("<function=", "<function name="), "</function>"
BARRED_CALL, END_BARRED_CALL = "<|tool_call|>", "<|/tool_call|>"
MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
USUAL_SPELLINGS = {"[THINK]": THINK, "[/THINK]": END_THINK}
"""An answer spells Mistral's tokens for thinking as other models' are, so readers know one form."""

_OF_CALLS = (
    *(CALL, END_CALL, PYTHON_TAG, *FUNCTIONS, "<function", END_FUNCTION),
    *("<parameter", "<parameter=", "</parameter>", "<param", "</param>", "<![CDATA[", "]]>"),
    *(BARRED_CALL, END_BARRED_CALL, MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGUMENTS),
)


def markers(has_tools: bool) -> tuple[str, ...]:
    """The control tokens that a chat's answer spells out."""
    return (THINK, END_THINK, *(_OF_CALLS if has_tools else ()))
