"""An answer depends on its request alone, and the request's options take effect."""

import numpy as np
import pytest
from support import models
from support.serving import HELLO, in_thread

from pumice.llm import load
from pumice.llm.engine.sequence import Sequence
from pumice.llm.model import engine_of


def later_turn_is_exact(model, is_exact=True):
    """Whether logits after earlier prompts and decoded tokens equal those from an empty cache."""
    runner, ids = engine_of(model), models.random_ids(300)
    runner.forget()
    fresh = runner.prefill(ids)[0]
    exact = True
    for prefilled, decoded in ((1, 3), (70, 9), (129, 0), (255, 4), (298, 1), (299, 0)):
        runner.forget()
        runner.prefill([*ids[: prefilled - 1], 2, 2])
        runner.prefill(ids[:prefilled])
        for count in range(prefilled + 1, prefilled + decoded + 1):
            runner.decode(ids[:count])
        logits, reused = runner._logits_after(Sequence(list(ids), 300, 1, is_exact=is_exact))
        assert reused >= prefilled
        exact &= np.array_equal(logits, fresh)
    return exact


@pytest.mark.parametrize("quant", ["w8a8", "f16"])
@pytest.mark.parametrize("name", [*models.EMULATORS, "cpu"])
def test_logits_do_not_depend_on_earlier_requests(name, quant, tiny_llama):
    with load(tiny_llama, quant, name) as model:
        # The control reuses decoded tokens. In so small a model, int8 hides most differences.
        assert quant == "w8a8" or name == "cpu" or not later_turn_is_exact(model, False)
        assert later_turn_is_exact(model)


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["w8a8", "f16"])
@pytest.mark.parametrize("name", [*models.EMULATORS, "cpu"])
def test_nor_do_those_of_a_real_model(name, quant):
    with load(models.SMOLLM2, quant, name) as model:
        assert not later_turn_is_exact(model, False)
        assert later_turn_is_exact(model)


@pytest.mark.parametrize("name", ["emulator", "cpu"])
def test_nor_do_those_of_a_recurrent_model(name, tmp_path, one_torch_thread):
    kinds = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
    folder = models.save_tiny_model(tmp_path, "qwen3_5_text", linear_num_value_heads=2, **kinds)
    with load(folder, "f16", name) as model:
        assert later_turn_is_exact(model)


def test_sampling_options_give_the_answers_of_the_python_api(tiny_llama):
    choices = [
        {},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 1.0, "seed": 2},
        {"top_k": 3, "seed": 1},
        {"top_p": 0.5, "seed": 1},
        {"min_p": 0.2, "seed": 1},
        {"repetition_penalty": 0.3},
        {"presence_penalty": -2},
        {"frequency_penalty": -0.5},
    ]
    with load(tiny_llama, device="emulator") as model:
        answers = [model.chat(HELLO, max_new_tokens=24, ignore_eos=True, **c) for c in choices]
        expected = ["".join(token.text for token in answer) for answer in answers]
        assert len(set(expected)) == len(choices)
        with in_thread(model) as client:

            def served(options):
                answer = client.chat(max_tokens=24, extra_body=options | {"ignore_eos": True})
                return answer.choices[0].message.content

            assert list(map(served, choices)) == expected
            assert served({"top_p": 1, "top_k": -1, "min_p": 0}) == expected[0]
            assert served({"top_p": 0, "temperature": 2}) == expected[0]
