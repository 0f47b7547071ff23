"""The choice of a tool, with SNIPS's intents as tools and Spec-Bench's prompts as plain chat."""

import random

from benchmarks.prompts import spread
from benchmarks.public_sets import PublicSets, percent
from benchmarks.subject import Subject
from lfm2_diffusion.engine.timing import Figures
from lfm2_diffusion.web.openai.bodies import ChatBody
from lfm2_diffusion.web.openai.tools import tool_of

# By intent: a name, a description and a parameter.
TOOLS = {
    "AddToPlaylist": ("add_to_playlist", "Add a song or an album to one of the user's playlists.", "playlist"),
    "BookRestaurant": ("book_restaurant", "Reserve a table at a restaurant.", "place"),
    "GetWeather": ("get_weather", "Get the weather forecast for a place.", "place"),
    "PlayMusic": ("play_music", "Play a song, an album or an artist.", "title"),
    "RateBook": ("rate_book", "Give a book a rating.", "title"),
    "SearchScreeningEvent": ("find_showtimes", "Find when and where movies are playing.", "movie"),
}


def declared(intent: str) -> Figures:
    name, description, parameter = TOOLS[intent]
    parameters = {"properties": {parameter: {"type": "string"}}, "required": [parameter], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def measure(subject: Subject, sets: PublicSets) -> Figures:
    """Each text gets two to four tools, drawn at random and in any order. No answer is written out."""
    rng = random.Random(0)

    def called(text: str, intent: str | None, tool_choice: str) -> list[str | None]:
        own = [intent] if intent else []
        intents = own + rng.sample([one for one in TOOLS if one != intent], rng.randint(2, 4) - len(own))
        tools = [declared(one) for one in rng.sample(intents, len(intents))]
        fields = {"messages": [{"role": "user", "content": text}], "tools": tools, "tool_choice": tool_choice}
        [plan] = ChatBody.model_validate(fields).plans(subject.engine)
        frame = next(frame for frame in subject.engine.run(plan) if frame.decision)
        return [text, intent and TOOLS[intent][0], tool_of(frame)]

    rows = spread([row for row in sets.snips() if row.label in TOOLS], subject.prompts)
    figures = {
        f"The right tool, under `{choice}`": [called(row.text, row.label, choice) for row in rows]
        for choice in ("required", "auto")
    }
    chats = spread(sets.chat(), subject.prompts)
    return figures | {"No tool for plain chat, under `auto`": [called(text, None, "auto") for text in chats]}


def table(figures: Figures) -> list[list[str]]:
    rows = ([name, percent([true == found for _, true, found in cases])] for name, cases in figures.items())
    return [["", "Right"], *rows]
