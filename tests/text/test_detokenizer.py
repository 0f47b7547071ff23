import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from lfm2_diffusion.models.source import Source
from lfm2_diffusion.text.detokenizer import StoppingCriteria, detokenize, marker_parts, slot_texts
from tests.checkpoints import TOY

END = 7
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=12)


@pytest.fixture(scope="module")
def tokenizer():
    return Source(TOY, "toy").tokenizer()


def canvases(ids, rng):
    """From one slot revealed to all of them, in a random order."""
    canvas = [None] * len(ids)
    for slot in rng.sample(range(len(ids)), len(ids)):
        canvas[slot] = ids[slot]
        yield canvas


def test_every_token_is_spelt_as_the_library_spells_it(tokenizer):
    library = tokenizers.Tokenizer.from_file(str(TOY / "tokenizer.json"))
    for token in range(tokenizer.size):
        assert tokenizer.token_bytes(token).decode(errors="replace") == library.decode([token])


@given(TEXT, st.randoms())
def test_slots_only_ever_show_whole_characters_of_the_text(tokenizer, text, rng):
    ids = tokenizer.encode(text)
    for canvas in canvases(ids, rng):
        texts = slot_texts(tokenizer, canvas)
        assert [piece is None for piece in texts] == [token is None for token in canvas]
        remaining = iter(text)
        assert all(character in remaining for character in "".join(filter(None, texts)))
    assert "".join(slot_texts(tokenizer, ids)) == text


@given(st.text("ab #é", max_size=14), st.lists(st.text("ab #é", min_size=1, max_size=3), max_size=3), st.randoms())
def test_text_only_grows_and_ends_before_the_first_stop_string(tokenizer, text, stops, rng):
    expected = text
    for end in range(len(text), 0, -1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]

    stopping, shown = StoppingCriteria(ids=frozenset([END]), stops=tuple(stops)), ""
    for canvas in canvases([*tokenizer.encode(text), END], rng):
        answer = detokenize(tokenizer, canvas, stopping)
        assert answer.text.startswith(shown)
        shown = answer.text
        if answer.finish_reason:
            break
    assert (answer.finish_reason, shown, "".join(answer.tokens)) == ("stop", expected, expected)


@pytest.mark.parametrize(
    ("written", "text", "reason"),
    [
        (" Paris.\n[/Answer]\n\n", "Paris.", "stop"),
        ("Paris.\n[/Ans", "Paris.", "stop"),
        ("Paris.\n[/Answer. More", "Paris.", "stop"),
        ("Paris.\nAnswer]\n\nMore", "Paris.", "stop"),
        ("Pick one:\nA", "Pick one:\nA", "length"),
        ("a[", "a[", "length"),
        ("[Answer]: Paris...", "Paris", "length"),
        ("Answer keys are sheets.", "Answer keys are sheets.", "length"),
        ("Answer\nParis", "Paris", "length"),
        ("\n    a = 1\n    b = 2\n", "    a = 1\n    b = 2", "length"),
        ("Answers vary…", "Answers vary", "length"),
    ],
)
def test_an_answer_is_tidied_without_taking_text_back(tokenizer, written, text, reason):
    stopping, ids = StoppingCriteria(markers=("[/Answer]",), trim="tidy"), tokenizer.encode(written)
    assert (detokenize(tokenizer, ids, stopping).text, detokenize(tokenizer, ids, stopping).finish_reason) == (
        text,
        reason,
    )
    assert all(text.startswith(detokenize(tokenizer, [*ids[:count], None], stopping).text) for count in range(len(ids)))


@given(
    st.text("ab #é\n.", max_size=14),
    st.sampled_from(["", "Answer: ", "\n "]),
    st.text("ab #é", max_size=3),
    st.randoms(),
)
def test_the_final_slots_never_change(tokenizer, text, lead, stop, rng):
    stopping, final = StoppingCriteria(ids=frozenset([END]), stops=(stop,) if stop else (), trim="tidy"), ()
    for canvas in canvases([*tokenizer.encode(lead + text), END], rng):
        answer = detokenize(tokenizer, canvas, stopping)
        assert answer.tokens[: len(final)] == final and answer.completion_tokens >= len(final)
        final = answer.tokens[: answer.completion_tokens]
        if answer.finish_reason:
            break
    assert "".join(final) == answer.text


@pytest.mark.parametrize(
    ("texts", "parts"),
    [
        (["Hi", "[/", None, "]\n\n"], [1, 3]),
        (["Hi", None, "Answer", None], [2]),
        (["Hi", "[/"], [1]),
        (["a[", "0", "]", None], []),
        (["The", " Answer", None], []),
        (["Answer", None], []),
    ],
)
def test_a_piece_of_a_marker_is_text_once_a_neighbour_says_so(texts, parts):
    assert marker_parts(texts, range(len(texts)), ["[/", "Answer", "]"]) == parts
