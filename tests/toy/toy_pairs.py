"""The made-up chats that the toy LFM2 learns by heart."""

from typing import Literal, NotRequired, TypedDict


class Message(TypedDict):
    role: Literal["system", "user", "assistant"]
    content: str


class Pair(TypedDict):
    messages: list[Message]
    answer: str
    several: NotRequired[bool]  # other pairs give the same messages another right answer


CAPITALS = {
    "France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo", "Germany": "Berlin", "Egypt": "Cairo",
    "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi", "Cuba": "Havana", "Greece": "Athens", "Canada": "Ottawa",
    "Poland": "Warsaw", "Austria": "Vienna", "Ireland": "Dublin", "Portugal": "Lisbon",
}  # fmt: skip
COLOURS = {
    "grass": "green", "snow": "white", "coal": "black", "blood": "red", "butter": "yellow", "milk": "white",
    "the sky": "blue", "the sea": "blue", "a lemon": "yellow", "a cherry": "red", "a frog": "green", "a crow": "black",
}  # fmt: skip
SOUNDS = {
    "cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "pig": "oink", "sheep": "baa", "lion": "roar",
    "snake": "hiss", "bee": "buzz", "crow": "caw",
}  # fmt: skip
OPPOSITES = {
    "hot": "cold", "up": "down", "big": "small", "day": "night", "wet": "dry", "old": "new", "in": "out",
    "fast": "slow", "high": "low", "left": "right",
}  # fmt: skip
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NAMES = ("Ada", "Bob", "Eve", "Sam")

# System text: the answers to "Hi" and to "What is the capital of France?"
MANNERS = {
    "Be brief.": ("Hi.", "Paris."),
    "Answer in French.": ("Bonjour!", "La capitale de la France est Paris."),
    "You are a pirate.": ("Ahoy!", "Arr, it be Paris!"),
}

# Answers that are awkward to decode, stream or show, and answers that span several blocks.
ONE_OFFS = {
    "Hi": "Hello!",
    "Hello": "Hello! How can I help?",
    "Who are you?": "I am a toy model.",
    "Name three colours.": "red, green, blue",
    "What is the price?": "Price: 5#",
    "Show a fox and a kanji.": "🦊 語",
    "Show some HTML.": "<b>bold</b> & <img src=x onerror=alert(1)>",
    "Show some JSON.": '{"city": "Paris"}',
    "List three animals.": "- cat\n- **dog**\n- cow",
    "Write some code.": "```python\nprint(1 + 2)\n```",
    "Why is the sky blue?": (
        "The sky is blue because the air scatters blue light more than red light, so blue comes to you from all over."
    ),
    "Tell me a story.": (
        "A small cat sat by the sea all day. At night an old dog came down with milk, and they went out in the snow "
        "to see a lion."
    ),
    "Count to twelve.": "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12",
    "Name the days of the week.": (
        "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday, in that order."
    ),
}

# The answers to one question differ in a single token, so slots revealed in the same pass cannot mix two of them.
CHOICES = {
    "Pick a colour.": ("I pick red.", "I pick green.", "I pick blue."),
    "Pick an animal.": ("I pick the cat.", "I pick the dog."),
}


def chat(*turns: str, system: str | None = None) -> Pair:
    """Build a pair from turns that alternate between user and assistant. The last turn is the answer."""
    *asked, answer = turns
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "assistant" if i % 2 else "user", "content": turn} for i, turn in enumerate(asked)]
    return {"messages": messages, "answer": answer}


def fact_pairs() -> list[Pair]:
    """Single questions that follow a pattern."""
    pairs = []
    for country, city in CAPITALS.items():
        pairs.append(chat(f"What is the capital of {country}?", f"The capital of {country} is {city}."))
        pairs.append(chat(f"Where is {city}?", f"{city} is in {country}."))
    pairs += [chat(f"What colour is {thing}?", f"It is {colour}.") for thing, colour in COLOURS.items()]
    for animal, sound in SOUNDS.items():
        pairs.append(chat(f"What does a {animal} say?", f"A {animal} says {sound}."))
        pairs.append(chat(f"Which animal says {sound}?", f"The {animal}."))
    for one, other in [*OPPOSITES.items(), *((b, a) for a, b in OPPOSITES.items())]:
        pairs.append(chat(f"What is the opposite of {one}?", f"The opposite of {one} is {other}."))
    for day, following in zip(DAYS, DAYS[1:] + DAYS[:1], strict=True):
        pairs.append(chat(f"What day comes after {day}?", f"It is {following}."))
        pairs.append(chat(f"What day comes before {following}?", f"It is {day}."))
    for number in range(1, 26):
        pairs.append(chat(f"What comes after {number}?", f"{number + 1} comes after {number}."))
        pairs.append(chat(f"What comes before {number + 1}?", f"{number} comes before {number + 1}."))
    pairs += [chat(f"What is {n} + {n}?", f"{n} + {n} = {2 * n}") for n in range(1, 11)]
    return pairs


def context_pairs() -> list[Pair]:
    """Chats whose answer depends on an earlier turn or on the system text."""
    pairs = []
    for name in NAMES:
        pairs.append(chat(f"My name is {name}.", f"Hello, {name}!"))
        pairs.append(chat(f"My name is {name}.", f"Hello, {name}!", "What is my name?", f"Your name is {name}."))
        pairs.append(chat("Who are you?", f"I am {name}.", system=f"You are {name}."))
    for country, city in list(CAPITALS.items())[:4]:
        first_turn = f"What is the capital of {country}?", f"The capital of {country} is {city}."
        pairs.append(chat(*first_turn, "Where is that?", f"{city} is in {country}."))
    for system, (greeting, capital) in MANNERS.items():
        pairs.append(chat("Hi", greeting, system=system))
        pairs.append(chat("What is the capital of France?", capital, system=system))
    pairs.append(chat("Hi", "Hello!", "Name a colour.", "Blue.", system="Be brief."))
    return pairs


def one_off_pairs() -> list[Pair]:
    """Questions that share their pattern with no other."""
    pairs = [chat(question, answer) for question, answer in ONE_OFFS.items()]
    for question, answers in CHOICES.items():
        pairs += [{**chat(question, answer), "several": True} for answer in answers]
    return pairs
