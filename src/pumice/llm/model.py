"""A language model on a device: loading it, and checking what it is asked."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pumice.errors import ContextOverflowError, ModelError
from pumice.llm.calibration import Calibration
from pumice.llm.constraint import Grammar, GrammarMask, grammar_of, vocabulary_of
from pumice.llm.embedding.embedder import Embedder
from pumice.llm.engine import sequence
from pumice.llm.engine.drafts import Lookup, SmallerModel
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.prefixes import shared_length
from pumice.llm.engine.runner import Runner
from pumice.llm.engine.sequence import Progress
from pumice.llm.folder import Folder, open_folder
from pumice.llm.footprint import cache_budget
from pumice.llm.generation import Answer, Generation, gathered
from pumice.llm.loading import load_network
from pumice.llm.packs.matrices import check_quant
from pumice.llm.rules import Steering
from pumice.llm.sampling import Bias, Mask, Sampler, check_count
from pumice.llm.schemas import enforceable
from pumice.llm.text.calls.grammar import Constraint, Thinking
from pumice.llm.text.chat import Chat, Conversation
from pumice.llm.text.endings import Ends
from pumice.llm.text.messages import Message
from pumice.llm.text.stream import AfterThinking, TextStream, check_stops
from pumice.nn.decoder import Decoder
from pumice.quantize.choice import NARROW
from pumice.runtime.device import Device
from pumice.runtime.opening import open_device

if TYPE_CHECKING:
    from llguidance import LLTokenizer

TokenIds = Sequence[int] | NDArray[np.integer[Any]]
Messages = Sequence[Mapping[str, Any]]
_CLOSED = "The model is closed. Load it again."


def load(
    name_or_folder: str | os.PathLike[str],
    quant: str | None = None,
    device: Device | str | None = None,
    *,
    adapter: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    share_8bit: float | None = None,
    progress: Progress | None = None,
    cache_bytes: int | None = None,
) -> "Model":
    """Loads a language model, embedder or reranker from a folder, GGUF file, Hub name or pack.

    `quant` is "w8a8", "w4a8" or "f16"; the default is a pack's own, or else "w8a8" for a language
    model and "f16" for the others.
    `device` is an open Device, or a name for `pumice.open`.
    `adapter` is the folder of a PEFT LoRA adapter, which is merged into the weights.
    For "w4a8", `calibration` is a text file to calibrate on, in place of the model's own samples,
    and `share_8bit` is the share of the layers' weights that stay at 8 bits, from 0 to 1.
    `progress(done, total)` is told how many weights are on the device. Before that, it follows each
    stage of a calibration from 0 to its total.
    `cache_bytes` is the memory for the keys and values of all sequences, running or cached.
    """
    check_quant(quant)
    if cache_bytes is not None:
        check_count("cache_bytes", cache_bytes)
    stage = (lambda title: nullcontext(progress)) if progress and quant == NARROW else None
    chosen = Calibration.read(quant, calibration, share_8bit, stage)
    with ExitStack() as resources:
        if not isinstance(device, Device):
            device = resources.enter_context(open_device(device))
        folder = open_folder(name_or_folder, adapter, wait=False)
        model = Model(folder, quant, device, progress, cache_bytes, chosen)
        model._resources = resources.pop_all()
    return model


class Model:
    """Made by `load`. Threads may share one, and their answers are computed together."""

    def __init__(
        self,
        folder: Folder,
        quant: str | None,
        device: Device,
        progress: Progress | None = None,
        cache_bytes: int | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self.device = device
        self.quant, self.task = folder.quant(quant), folder.task
        folder, network, self.weight_bytes, self._formats, self._cached = load_network(
            folder, self.quant, calibration or Calibration(), device, progress
        )
        self.context_length = folder.recipe.limit if folder.recipe else folder.config.context_length
        self._folder = folder
        self._resources = ExitStack()
        self._missing_ids = folder.tokenizer.missing_ids(folder.config.vocab_size)
        self._chat = Chat(folder.template, folder.tokenizer) if folder.template else None
        if cache_bytes is None:
            cache_bytes = cache_budget(device, self.weight_bytes)
        self._engine: Engine | None = None
        self._embedder: Embedder | None = None
        if folder.recipe:
            self._embedder = Embedder(network, folder.tokenizer, folder.recipe, device)
        elif isinstance(network, Decoder):
            self._engine = Engine(Runner(network, device), int(cache_bytes))
        self._drafting = WeakSet[Model]()
        """The models whose tokenizers were found to be this one's."""

    def encode(self, text: str) -> list[int]:
        """The ids of a plain prompt, with a start token if the model uses one."""
        return self._folder.tokenizer.encode(text)

    def encode_chat(
        self, messages: Messages, template_variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        """The ids of a conversation in the model's template, ready for the assistant's turn."""
        conversation = chat_of(self).conversation(messages, template_variables)
        return self._folder.tokenizer.encode_rendered(conversation.text)

    def decode(self, token_ids: TokenIds) -> str:
        """The text of `token_ids`, without control tokens."""
        return self._folder.tokenizer.decode(self._valid_ids(token_ids))

    def logits(self, token_ids: TokenIds) -> NDArray[np.float32]:
        """The [tokens, vocabulary] logits that follow each token, from an empty context."""
        return engine_of(self).all_logits(self._fitting_ids(token_ids))

    def generate(
        self,
        prompt_or_ids: str | TokenIds,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        typical_p: float | None = None,
        repetition_penalty: float | None = None,
        repetition_window: int | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
        schema: Mapping[str, Any] | Grammar | None = None,
        logprobs: int | None = None,
        progress: Progress | None = None,
        draft: "Literal['lookup'] | Model | None" = "lookup",
    ) -> Generation:
        """Continues a prompt as it stands, with no template. Yields `Token(id, text)`.

        Sampling settings that are None come from the model's generation_config.json.
        `schema` is a JSON Schema that the answer's text must fit.
        `logprobs` asks for each token's log-probability, and those of so many likeliest ones.
        `progress(done, total)` is called between chunks of the prompt, and may raise to cancel.
        `draft` guesses tokens ahead, from the text so far or with a smaller model. It changes none.
        """
        self._folder.require_task("generate")
        tokenizer, rules = self._folder.tokenizer, self._folder.rules
        rules.check()
        turn = prompt_or_ids if isinstance(prompt_or_ids, _NewTurn) else None
        if isinstance(prompt_or_ids, str):
            tokenizer.check_length(prompt_or_ids, self.context_length)
            prompt_or_ids = self.encode(prompt_or_ids)
        prompt = self._fitting_ids(prompt_or_ids)
        if not prompt:
            raise ValueError("The prompt is empty. Give at least one token.")
        # The last token of an answer is never fed back, so it needs no room.
        limit = self.context_length - len(prompt) + 1
        if max_new_tokens is None:
            max_new_tokens = rules.longest_answer(len(prompt))
        if max_new_tokens is not None:
            check_count("max_new_tokens", max_new_tokens)
            limit = min(limit, max_new_tokens)
        sampling = self._folder.sampling.overridden(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            typical_p=typical_p,
            repetition_penalty=repetition_penalty,
            repetition_window=repetition_window,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        ends = Ends() if ignore_eos else self._ends(is_chat=turn is not None)
        masks: list[Mask] = [Steering(rules, prompt, ends.ids)]
        if logit_bias:
            masks.append(Bias(logit_bias, self._folder.config.vocab_size))
        constraint = None
        shown = turn.shown if turn else ()
        thinking: Thinking = "off"
        if schema is not None:
            if not isinstance(schema, Grammar):
                thinking = turn.thinking if turn else "off"
                wanted = Constraint(schema=enforceable(schema))
                schema = grammar_of(wanted, tokenizer, thinking, shown)
            constraint = GrammarMask(schema, self._vocabulary, ends.ids)
        sampler = Sampler(
            sampling,
            seed,
            prompt,
            self._missing_ids,
            *masks,
            constraint=constraint,
            logprobs=logprobs,
        )
        # The model's own stop strings must not cut off what a grammar has yet to close.
        stops = [
            *check_stops(stop),
            *(ends.stops if not constraint or constraint.is_complete else ()),
        ]
        before = () if turn and turn.is_fresh else prompt
        stream = TextStream(tokenizer, stops, before, shown)
        if thinking in ("open", "possible"):
            stream = AfterThinking(tokenizer, stops, is_open=thinking == "open")
        request = sequence.Sequence(prompt, len(prompt), limit, sampler.draw, ends.ids)
        request.drafter, request.lasting = self._drafter(draft), turn.lasting if turn else None
        return Generation(engine_of(self), request, stream, progress, sampler.logprobs)

    def generate_batch(
        self,
        prompts: Iterable[str | TokenIds],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        **options: Any,
    ) -> list[Answer]:
        """Continues several prompts at once. Each answer is what `generate` would give."""
        if isinstance(prompts, str):
            raise TypeError("generate_batch takes a list of prompts. Use generate for one.")
        each = [self.generate(x, max_new_tokens, temperature, **options) for x in prompts]
        return gathered(engine_of(self), each)

    def chat_batch(self, conversations: Iterable[Messages], **options: Any) -> list[Answer]:
        """Answers several conversations at once. Each answer is what `chat` would give."""
        conversations = list(conversations)
        if any(isinstance(messages, str | Mapping) for messages in conversations):
            raise TypeError("chat_batch takes a list of lists of messages. Use chat for one.")
        return gathered(engine_of(self), [self.chat(x, **options) for x in conversations])

    def chat(
        self,
        messages: Messages,
        *,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generation:
        """Answers `[{"role": ..., "content": ...}]`, with the options of `generate`.

        `template_variables` reach the chat template, for example `{"enable_thinking": False}`.
        """
        chat = chat_of(self)
        conversation = chat.conversation(messages, template_variables, context=self.context_length)
        return answer(self, conversation, options)

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
        progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """The [texts, dimensions] vectors of an embedding model, or one vector for one string.

        `prompt` goes before each text, and `prompt_name` chooses one of the model's own.
        A text of more than `context_length` tokens is an error, unless `truncate` is set.
        `progress(done, total)` counts tokens, and may raise to cancel.
        """
        embedder, is_one = embedder_of(self, "embed"), isinstance(texts, str)
        listed = [texts] if isinstance(texts, str) else texts
        inputs = embedder.texts(listed, prompt_name, prompt, truncate)
        vectors = embedder.vectors(inputs, dimensions, progress)
        return vectors.reshape(-1) if is_one else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        progress: Progress | None = None,
    ) -> NDArray[np.float32]:
        """A cross-encoder's score for each document, in their order. Higher is more relevant."""
        embedder = embedder_of(self, "rerank")
        return embedder.scores(embedder.pairs(query, documents, truncate), progress)

    def close(self) -> None:
        """Lets go of the weights, and closes the device if `load` opened it."""
        self._engine = self._embedder = None
        self._resources.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        return vocabulary_of(self._folder.tokenizer, self._folder.config.vocab_size)

    def _drafter(self, draft: object) -> sequence.Drafter | None:
        if draft is None:
            return None
        if isinstance(draft, str) and draft == "lookup":
            return Lookup()
        if not isinstance(draft, Model):
            raise ValueError(f"draft must be 'lookup', a loaded model or None, not {draft!r:.60}.")
        # This also keeps two models from waiting for each other's drafts.
        if draft.weight_bytes >= self.weight_bytes:
            raise ValueError("A draft model must be smaller than the model that it drafts for.")
        ours, theirs = self._folder, draft._folder
        ids = range(min(ours.config.vocab_size, theirs.config.vocab_size))
        if draft not in self._drafting:
            if any(ours.tokenizer.name(id) != theirs.tokenizer.name(id) for id in ids):
                raise ModelError(
                    f"{theirs.name} can't draft for {ours.name}: their tokenizers differ. "
                    "Choose a model of the same family."
                )
            self._drafting.add(draft)
        return SmallerModel(engine_of(draft), draft.context_length, len(ids))

    def _ends(self, is_chat: bool) -> Ends:
        ids, stops = chat_of(self).ends if is_chat else Ends()
        return Ends(self._folder.end_ids | ids, (*self._folder.rules.stop_strings, *stops))

    def _valid_ids(self, token_ids: TokenIds) -> list[int]:
        ids = np.asarray(token_ids)
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"Token ids must be integers, not {ids.dtype}. Use encode() for text.")
        if ids.ndim != 1:
            raise ValueError(f"Token ids must be one sequence, not of shape {ids.shape}.")
        vocab_size = self._folder.config.vocab_size
        outside = ids[(ids < 0) | (ids >= vocab_size)]
        if outside.size:
            raise ValueError(f"Token id {outside[0]} is outside the vocabulary of {vocab_size}.")
        return list(ids.tolist())

    def _fitting_ids(self, token_ids: TokenIds) -> list[int]:
        ids = self._valid_ids(token_ids)
        if len(ids) > self.context_length:
            raise ContextOverflowError(
                f"The prompt has {len(ids)} tokens, but the model's context holds "
                f"{self.context_length}. Shorten it."
            )
        return ids


def engine_of(model: Model) -> Engine:
    """For the server and the commands, which work below `generate`."""
    model._folder.require_task("generate")
    if model._engine is None:
        raise ModelError(_CLOSED)
    return model._engine


def embedder_of(model: Model, task: str | None = None) -> Embedder:
    model._folder.require_task(task or ("rerank" if model.task == "rerank" else "embed"))
    if model._embedder is None:
        raise ModelError(_CLOSED)
    return model._embedder


def origin_of(model: Model) -> tuple[Folder, bool]:
    """The folder as it was when the weights were read, and whether they came from the cache."""
    return model._folder, model._cached


def formats_of(model: Model) -> dict[str, str]:
    """The format of each matrix."""
    return model._formats


def chat_of(model: Model) -> Chat:
    model._folder.require_task("generate")
    if model._chat is None:
        raise ModelError(
            f"{model._folder.path} has no chat template, so it only continues text. "
            "Use generate, or the model's instruct version."
        )
    return model._chat


def answer(model: Model, conversation: Conversation, options: Mapping[str, Any]) -> Generation:
    """The second half of `Model.chat`."""
    tokenizer = model._folder.tokenizer
    turn = _NewTurn(tokenizer.encode_rendered(conversation.text))
    turn.shown, turn.is_fresh = conversation.shown, not conversation.is_begun
    turn.thinking = chat_of(model).thinking_after(conversation)
    if engine_of(model).is_recurrent:
        # Templates write a past answer differently, without its thinking for one.
        later = [*conversation.messages, Message("assistant", "."), Message("user", ".")]
        with suppress(ModelError, ValueError):
            text = chat_of(model).render(later, conversation.variables)
            turn.lasting = shared_length(turn, tokenizer.encode_rendered(text))
    return model.generate(turn, **options)


class _NewTurn(list[int]):
    """The prompt of a chat."""

    is_fresh = True
    """Whether the answer is a text of its own, and doesn't continue the prompt's last word."""
    shown: Collection[str] = ()
    thinking: Thinking = "off"
    lasting: int | None = None
    """How many of its tokens will also start the prompt of the next turn."""
