"""Servers on loopback, in a thread or a process of their own, and a model that follows a script."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import closing, contextmanager, nullcontext

import numpy as np
import ollama
import openai

from pumice.llm.engine import engine
from pumice.server.cards import card_of
from pumice.server.keeper import Place
from pumice.server.lifetime import Server
from pumice.server.listener import listen
from pumice.server.origins import Origins
from pumice.server.scorer import Scorer
from pumice.server.table import Limits, Served, Table
from pumice.server.writer import Writer
from support import models
from support.cli import environment

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]
PATIENCE = 60


class Client:
    """The official clients as `openai` and `ollama`, and plain HTTP for all else."""

    def __init__(self, port):
        self.port = port
        url = f"http://127.0.0.1:{port}/v1"
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=url, api_key="key", max_retries=0, http_client=direct)
        self.ollama = ollama.Client(url.removesuffix("/v1"), trust_env=False, verify=False)

    def chat(self, messages=HELLO, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # OpenAI's, of its own route
            return self.openai.completions.create(model="any", prompt=prompt, **options)

    def begin(self, path, body=None, method="POST", headers=None):
        """Sends a request, and returns its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, headers or {})
        return connection

    def send(self, *request, **options):
        """Returns the status and the JSON."""
        with closing(self.begin(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def health(self):
        return self.send("/health", method="GET")[1]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)


def joined(chunks):
    """The content, the reasoning, the calls and the finish reason of a streamed chat."""
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    deltas = [choice.delta for choice in choices]
    assert deltas[0].role == "assistant" and not any(c.finish_reason for c in choices[:-1])
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    assert [call.index for call in calls] == list(range(len(calls)))
    return (
        "".join(delta.content or "" for delta in deltas),
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        choices[-1].finish_reason,
    )


def whole(answer):
    """The same of a plain one."""
    message = answer.choices[0].message
    calls = message.tool_calls or ()
    return (
        message.content or "",
        getattr(message, "reasoning_content", ""),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        answer.choices[0].finish_reason,
    )


def served(model, name="org/tiny"):
    """A row for a model that the test keeps loaded."""
    card = card_of(name, model._folder, model.quant)
    answerer = Writer(model) if model.task == "generate" else Scorer(model)
    return Served(card, lambda: nullcontext(answerer))


@contextmanager
def in_thread(model, api_key=None, max_queue=32, allowed=(), parallel=16, max_loaded=None):
    """`model` may be a list of rows, which then load on demand."""
    ready, rows = threading.Event(), model if isinstance(model, list) else [served(model)]
    settings = {"api_key": api_key, "origins": Origins(allowed), "ready": ready.set}
    limits = Limits(parallel, max_queue, max_loaded)
    with Table(rows, limits) as table, listen("127.0.0.1", 0) as listener:
        if rows is not model:
            table.preload(rows[0])
        server = Server(table, Place("cpu", False), **settings)
        client = Client(listener.getsockname()[1])
        client.server = server
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            assert ready.wait(PATIENCE)
            yield client
        finally:
            client.openai.close()
            server.should_exit = True
            thread.join()


@contextmanager
def in_process(model, *flags, prelude="", env=None):
    """The command, after the Python in `prelude`. The client has its `process` and its `log()`."""
    program = f"{prelude}\nimport sys, pumice.cli\nsys.exit(pumice.cli.main())"
    names = [str(model)] if model else []
    command = [sys.executable, "-c", program, "serve", *names, "--port", "0", "--json", *flags]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, env=environment(**env or {})
        ) as process,
    ):

        def read_log():
            with open(log.name, encoding="utf-8") as file:
                return file.read()

        try:
            line = process.stdout.readline()
            assert line, read_log()
            client = Client(json.loads(line)["port"])
            client.process, client.log = process, read_log
            with client.openai:
                yield client
        finally:
            process.kill()


class Script(engine.Engine):
    """Takes the place of a model's network, behind its real template, tokenizer and sampler.

    `before(kind)` is called before each chunk of the prompt and each decoding run.
    """

    def __init__(self, model):
        self._tokenizer = model._folder.tokenizer
        self.prompts = []
        self.before = lambda kind: None
        self.say("hi")
        runner = model._engine.runner
        runner.run, runner.widths = self._logits, (16, 1)
        super().__init__(runner, 1 << 26)
        model._engine = self

    def say(self, text):
        self._ids = [*self._tokenizer.encode_rendered(text), models.END]

    @property
    def prompt(self):
        """The last one, with its control tokens."""
        return self._tokenizer._backend.decode(self.prompts[-1], skip_special_tokens=False)

    def check(self):
        self.before("check")

    def read_ahead(self, ids, owner, progress):
        pass

    def follow(self, sequence, progress):
        self.prompts.append(list(sequence.ids))
        sequence.owner = object()
        yield from super().follow(sequence, progress)

    def _logits(self, parts):
        self.before("prefill" if parts[0].entry.is_prompt else "decode")
        results = [np.zeros((part.wanted, models.VOCABULARY), np.float32) for part in parts]
        for logits, (sequence, *_) in zip(results, parts, strict=True):
            logits[:, self._ids[len(sequence.ids) - sequence.prompt]] = 100
        return results
