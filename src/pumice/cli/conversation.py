"""The state of one `pumice chat`: its turns, its settings, and the commands that change them."""

import json
import re
from contextlib import closing
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pumice.cli import models
from pumice.cli.common import note
from pumice.host.draft import Draft
from pumice.llm.model import Model
from pumice.llm.sampling import Sampling, check_count
from pumice.llm.text.forgetting import remembered

Message = dict[str, str]

_HELP = """\
/set              show the settings; so does /show
/set NAME VALUE   change one, such as /set temperature 0.7; the VALUE default undoes that
/set system TEXT  change the system prompt
/set think on     let a model that can think do so, or not with off
/set speed off    hide the line with an answer's speed, or show it with on
/save FILE        write the conversation as JSON, which pumice finetune reads
/clear            forget the conversation
/bye              leave; so do /exit and Ctrl-D
Alt-Enter starts a new line, and so does Enter between \""" and \""".
The arrow keys and Ctrl-R find what you typed before."""

_COMMANDS = ("/help", "/?", "/set", "/show", "/save", "/load", "/clear", "/bye", "/exit", "/quit")
_WITHOUT_WORDS = ("/clear", "/bye", "/exit", "/quit")
_NUMBERS: dict[str, type] = {
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "seed": int,
}
_SWITCH = {"on": True, "true": True, "": True, "off": False, "false": False}
# What Ollama's users type after /set.
_OLLAMA = {
    "nothink": "think off",
    "verbose": "speed on",
    "quiet": "speed off",
    "parameter": "",
    "num_predict": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
}


class Conversation:
    def __init__(
        self,
        model: Model,
        system: str | None,
        options: dict[str, Any],
        think: bool | None,
        shows_speed: bool,
    ) -> None:
        self._model, self._defaults = model, options
        self.options, self.shows_speed, self.is_over = dict(options), shows_speed, False
        self._opening, self._think = models.opening(system), think
        self._turns: list[Message] = []
        self._forgotten = 0
        """How many of the first turns the model no longer sees."""
        self._saved: set[Path] = set()
        # A model that can't chat says so before the user types anything.
        self._length([{"role": "user", "content": "Hello"}])

    @property
    def variables(self) -> dict[str, Any]:
        return models.thinking(self._model, self._think)

    def messages_for(self, question: str) -> list[Message]:
        """If the context lacks room for an answer, the oldest turns go."""
        context, longest = self._model.context_length, self.options["max_new_tokens"]
        known = [*self._turns[self._forgotten :], {"role": "user", "content": question}]
        kept = remembered(known, self._length, context, longest)
        # A question that is too long by itself gets an error, which must cost no turn.
        if (lost := len(known) - len(kept)) and self._length(kept) <= context:
            self._forgotten += lost
            gone = "turn" if lost == 2 else f"{lost // 2} turns"
            note(f"The context is full, so the model forgets the oldest {gone}.")
        return [*self._opening, *kept]

    def add(self, question: str, answer: str) -> None:
        self._turns += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]

    def obeys(self, line: str) -> bool:
        """Runs the line if it is a command. Any other text is for the model, /etc/hosts too."""
        command, rest = _first_word(line)
        if command not in _COMMANDS or (rest and command in _WITHOUT_WORDS):
            near = get_close_matches(command, _COMMANDS, 1, 0.75)
            if near and re.fullmatch("/[a-z]+", command) and not rest:
                raise ValueError(f"There is no command {command}. Did you mean {near[0]}?")
            return False
        if command in ("/help", "/?"):
            note(_HELP)
        elif command == "/set":
            self._set(rest)
        elif command == "/show":
            self._set("")
        elif command == "/load":
            raise ValueError("For another model, leave and run: pumice chat MODEL")
        elif command == "/save":
            self._save(rest)
        elif command == "/clear":
            self._turns, self._forgotten, self._saved = [], 0, set()
        else:
            self.is_over = True
        return True

    def _length(self, turns: list[Message]) -> int:
        return len(self._model.encode_chat([*self._opening, *turns], self.variables))

    def _set(self, text: str) -> None:
        name, value = _first_word(text)
        while name in _OLLAMA:
            name, value = _first_word(f"{_OLLAMA[name]} {value}")
        name, resets = name.replace("-", "_"), value == "default"
        if name == "system":
            self._opening = models.opening(None if resets else value.strip('"'))
        elif name == "think":
            think = None if resets else _switch(name, value)
            models.thinking(self._model, think)
            self._think = think
        elif name == "speed":
            self.shows_speed = _switch(name, value)
        elif name in _NUMBERS:
            self.options[name] = self._defaults.get(name) if resets else _number(name, value)
        elif name:
            known = ", ".join([*_NUMBERS, "system", "think", "speed"])
            raise ValueError(f"There is no setting {name!r:.40}. There are {known}.")
        values = {name: self.options.get(name) for name in _NUMBERS}
        values["system"] = self._opening[0]["content"] if self._opening else None
        values |= {"think": self._think, "speed": self.shows_speed}
        for each in [name] if name else values:
            shown = {None: "none" if each == "seed" else "the model's", True: "on", False: "off"}
            found = values[each]
            note(f"{each}: {shown[found] if found is None or isinstance(found, bool) else found}")

    def _save(self, name: str) -> None:
        """It replaces only a file that this conversation was saved to before."""
        if not name or not self._turns:
            raise ValueError("Give /save a file's name, once there is a turn to save.")
        path = Path(name.strip("\"'")).expanduser()
        line = json.dumps({"messages": [*self._opening, *self._turns]}, ensure_ascii=False)
        try:
            with closing(Draft(path, replace=path in self._saved)) as draft:
                draft.path.write_bytes(f"{line}\n".encode())
                draft.commit()
        except OSError as error:
            raise ValueError(f"Can't save to {path}: {error.strerror}. Choose another.") from None
        self._saved.add(path)
        note(f"Saved to {path}.")


def _first_word(text: str) -> tuple[str, str]:
    word, rest = [*text.split(maxsplit=1), "", ""][:2]
    return word, rest.strip()


def _switch(name: str, value: str) -> bool:
    if value.lower() not in _SWITCH:
        raise ValueError(f"{name} is on or off, not {value!r:.40}.")
    return _SWITCH[value.lower()]


def _number(name: str, text: str) -> Any:
    try:
        value = _NUMBERS[name](text)
    except ValueError:
        kind = "a whole number" if _NUMBERS[name] is int else "a number, such as 0.7"
        raise ValueError(f"{name} is {kind}, not {text!r:.40}.") from None
    if name in ("max_new_tokens", "seed"):
        check_count(name, value)
    else:
        Sampling().overridden(**{name: value})
    return value
