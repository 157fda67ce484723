"""Uses a server through one client library, with that library's default settings.

It runs with the `clients` group installed, as `python -I clients.py NAME PORT`. Telemetry is
off, and any connection other than to that port on loopback is an error.
"""

import asyncio
import json
import os
import sys
from typing import Literal

from pydantic import BaseModel

NAME, PORT = sys.argv[1], int(sys.argv[2])
HOST = f"http://127.0.0.1:{PORT}"
CAPITAL = "What is the capital of France? Answer in one word."
WEATHER = "What is the weather in Paris?"
FACTS = "Ada is 36 years old. Give her name and age as JSON."
CALLS, STRANGERS = [], []


class Person(BaseModel):
    """A person."""

    name: str
    age: int


def get_weather(city: str) -> Literal["It is 31 degrees and sunny."]:
    """Get the current weather in a city.

    Args:
        city: The name of the city.
    """
    CALLS.append(city)
    return "It is 31 degrees and sunny."


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city."}
TOOL = {"type": "function", "function": FUNCTION | {"parameters": CITY}}


def asked(text):
    return [{"role": "user", "content": text}]


def check(plain, streamed, person, weather):
    assert "Paris" in plain and "Paris" in streamed, (plain, streamed)
    assert (person.name, person.age) == ("Ada", 36), person
    assert "Paris" in CALLS[0] and "31" in weather, (CALLS, weather)
    CALLS.clear()


def round_trip(create):
    """For a client with OpenAI's types."""
    said = create(messages=asked(WEATHER), tools=[TOOL]).choices[0].message
    call = said.tool_calls[0]
    found = get_weather(**json.loads(call.function.arguments))
    result = {"role": "tool", "tool_call_id": call.id, "content": found}
    return create(messages=[*asked(WEATHER), said, result], tools=[TOOL]).choices[0].message.content


def chats(create):
    chunks = create(messages=asked(CAPITAL), stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return create(messages=asked(CAPITAL)).choices[0].message.content, streamed


def use_openai():
    import openai

    client = openai.OpenAI()

    def create(**options):
        return client.chat.completions.create(model="m", **options)

    parsed = client.chat.completions.parse(model="m", messages=asked(FACTS), response_format=Person)
    check(*chats(create), parsed.choices[0].message.parsed, round_trip(create))
    with client.responses.stream(model="m", input=CAPITAL) as stream:
        streamed = stream.get_final_response().output_text
    tools = [{"type": "function", **TOOL["function"]}]
    *_, call = items = client.responses.create(model="m", input=WEATHER, tools=tools).output
    found = get_weather(**json.loads(call.arguments))
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": found})
    check(
        client.responses.create(model="m", input=CAPITAL).output_text,
        streamed,
        client.responses.parse(model="m", input=FACTS, text_format=Person).output_parsed,
        client.responses.create(model="m", input=asked(WEATHER) + items, tools=tools).output_text,
    )


def use_ollama():
    import ollama

    said = ollama.chat("m", asked(WEATHER), tools=[get_weather]).message
    result = {"role": "tool", "content": get_weather(**said.tool_calls[0].function.arguments)}
    facts = ollama.chat("m", asked(FACTS), format=Person.model_json_schema()).message.content
    check(
        ollama.generate("m", CAPITAL).response,
        "".join(line.message.content for line in ollama.chat("m", asked(CAPITAL), stream=True)),
        Person.model_validate_json(facts),
        ollama.chat("m", [*asked(WEATHER), said, result], tools=[get_weather]).message.content,
    )


async def use_agents():
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    for model in ("m", OpenAIChatCompletionsModel("m", AsyncOpenAI())):

        async def run(text, model=model, **options):
            return (await Runner.run(Agent("Helper", model=model, **options), text)).final_output

        streaming = Runner.run_streamed(Agent("Helper", model=model), CAPITAL)
        events = [x.data async for x in streaming.stream_events() if x.type == "raw_response_event"]
        check(
            await run(CAPITAL),
            "".join(x.delta for x in events if x.type == "response.output_text.delta"),
            await run(FACTS, output_type=Person),
            await run(WEATHER, tools=[function_tool(get_weather)]),
        )


async def use_pydantic_ai():
    from pydantic_ai import Agent

    for model in ("openai:m", "openai-chat:m"):
        async with Agent(model).run_stream(CAPITAL) as stream:
            streamed = "".join([text async for text in stream.stream_text(delta=True)])
        check(
            (await Agent(model).run(CAPITAL)).output,
            streamed,
            (await Agent(model, output_type=Person).run(FACTS)).output,
            (await Agent(model, tools=[get_weather]).run(WEATHER)).output,
        )


def use_langchain():
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI, OpenAI

    model, weather = ChatOpenAI(model="m"), tool(get_weather)
    people = [
        model.with_structured_output(Person, method=method).invoke(FACTS)
        for method in ("json_schema", "function_calling", "json_mode")
    ]
    assert people[0] == people[1] == people[2], people
    said = model.bind_tools([weather]).invoke(WEATHER)
    history = [*asked(WEATHER), said, weather.invoke(said.tool_calls[0])]
    streamed = "".join(chunk.text for chunk in model.stream(CAPITAL))
    check(
        model.invoke(CAPITAL).text,
        streamed,
        people[0],
        model.bind_tools([weather]).invoke(history).text,
    )
    numbers, letters = OpenAI(model="m", max_tokens=4, temperature=0).batch(
        ["1, 2, 3,", "a, b, c,"]
    )
    assert "4" in numbers and "d" in letters, (numbers, letters)


def use_instructor():
    import instructor

    client = instructor.from_provider("openai/m")
    person = client.create(messages=asked(FACTS), response_model=Person)
    *_, streamed = client.create_partial(messages=asked(FACTS), response_model=Person)
    assert person.model_dump() == streamed.model_dump() == {"name": "Ada", "age": 36}


def use_litellm():
    import litellm

    for model, url in (("openai/m", f"{HOST}/v1"), ("ollama_chat/m", HOST)):

        def create(model=model, url=url, **options):
            return litellm.completion(model, api_base=url, **options)

        facts = create(messages=asked(FACTS), response_format=Person).choices[0].message.content
        check(*chats(create), Person.model_validate_json(facts), round_trip(create))


def only_our_server(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = tuple((arguments[1] if event == "socket.connect" else arguments)[:2])
        if address not in (("127.0.0.1", PORT), (b"127.0.0.1", PORT)):
            STRANGERS.append(address)
            raise OSError(f"The client tried to reach {address}.")


if __name__ == "__main__":
    os.environ.update(
        OPENAI_BASE_URL=f"{HOST}/v1",
        OPENAI_API_KEY="unused",
        OLLAMA_HOST=HOST,
        OLLAMA_API_BASE=HOST,
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        DO_NOT_TRACK="1",
        no_proxy="127.0.0.1",
    )
    sys.addaudithook(only_our_server)
    if running := globals()[f"use_{NAME}"]():
        asyncio.run(running)
    assert not STRANGERS, STRANGERS
