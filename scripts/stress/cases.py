"""The models of a soak, and the seeded requests that are put to them."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from formats import Format, Reply, tool
from harness import FIXTURES, checkpoint, user, write_cards
from pictures import data_url, pattern, save

# Between them they keep pages, windows, latents and slots.
BLIND = ["autoround-w4", "families/qwen3.5-moe-w4", "families/deepseek-v4-w4"]
SIGHTED = ["vision/smolvlm", "vision/inkling", "vision/kimi-k3"]
MODELS = [Path(fixture).name for fixture in BLIND + SIGHTED]
# In USD for a million tokens.
PRICES = {"input": 3, "cached_input": 1, "output": 15}

PROPERTIES = [
    {"type": "string", "maxLength": 12},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": 3, "maximum": 90},
    {"type": "array", "items": {"enum": ["é", 1, None]}, "maxItems": 3},
    {"type": "boolean"},
]
WORDS = "tallow wax wick flame ไทย 中文 😀 <|im_end|> </think> \n".split(" ")


def write_models(folder: Path) -> list[str]:
    """Returns the names of the cards."""
    sources = [checkpoint(name, folder / Path(name).name) for name in BLIND] + [FIXTURES / name for name in SIGHTED]
    price = ", ".join(f"{kind} = {amount}" for kind, amount in PRICES.items())
    return write_cards(folder, {source.name: f"source = '{source}'\nprice = {{ {price} }}" for source in sources})


def prose(chance: random.Random, most_words: int) -> str:
    return " ".join(["Say", *chance.choices(WORDS, k=chance.randrange(most_words)), "now"])


@dataclass
class Case:
    model: str
    text: str
    image: str | None
    options: dict[str, Any]
    sampling: dict[str, Any]

    @staticmethod
    def draw(chance: random.Random) -> "Case":
        model = chance.choice(MODELS)
        function = tool("f", a=chance.choice(PROPERTIES), b=chance.choice(PROPERTIES))
        kinds: list[dict[str, Any]] = [
            {},
            {"stop": ["e", "\n\n"], "effort": "none"},
            {"system": "Be brief. " * 20},
            {"schema": function["parameters"]},
            {"tools": [function], "choice": chance.choice([None, "required", "f"])},
        ]
        sees = f"vision/{model}" in SIGHTED and chance.random() < 0.5
        image = data_url(save(pattern(chance.randint(8, 40), chance.randint(8, 40)))) if sees else None
        options = {"limit": chance.choice([1, 8, 40, 150]), **chance.choice(kinds)}
        sampling = {"seed": chance.getrandbits(32), "temperature": chance.choice([0, 0.7, 1]), "top_p": 0.95}
        return Case(model, prose(chance, 60), image, options, sampling)

    def messages(self, api: Format) -> list[Any]:
        return user([api.image(self.image), api.text(self.text)] if self.image else self.text)

    def ask(self, api: Format) -> Reply:
        # A stored response would rightly make the server grow, up to its limit for those.
        return api.ask(self.messages(api), {**self.sampling, "store": False}, **self.options)
