"""The texts that the quantiser gives a model. They are model-written."""

# For the input scales. Models put their largest activations on the first token, the first full
# stop and the first line end, so all come early.
MIXTURE = """The harbour was closed on Friday.
"We lost 3 boats," said Ms Okafor, who had warned the council in 1998.

def mean(xs): return sum(xs) / len(xs)

Why does ice float? Because water expands as it freezes. Il pleut encore, 你好。
Thank you, and I hope that this helps you to decide what to do next."""

# For a model to continue, so that its own samples cover what people ask of it.
OPENINGS = (
    "The minister said on Tuesday that",
    "It was nearly dark when she",
    "import os\nimport sys\n\n\ndef",
    "In the late nineteenth century,",
    "This agreement is made between",
    "Abstract. We report",
    "Police have confirmed that",
    "I have been meaning to write about",
    "La ville est connue pour",
    "Shares fell sharply after",
    'The old man looked at him and said, "',
    "To install the package,",
    "The species is found in",
    "After a goalless first half,",
    "Die Geschichte der Stadt",
    "Patients with chronic",
    "Dear Sir or Madam,\n\n",
    "Theorem 2. Let",
    "Review: the film",
    "今天我们来讨论",
    "The court held that",
    "Preheat the oven",
    "#include <stdio.h>\n",
    "El gobierno anunció que",
)

QUESTIONS = (
    "Explain how vaccines work, and why some need boosters.",
    "Write a Python class for a bank account, with tests.",
    "A train covers 210 km in 2.5 hours, then 90 km in 45 minutes. Work out its average speed.",
    "Write a short story about a journey that goes wrong.",
    "Plan a week in Japan for a family of four.",
    "Give me a JSON list of five countries with their capitals, populations and currencies.",
    "What caused the fall of the Roman Empire?",
    "My manager keeps changing my deadlines. What should I do?",
)
