"""DiffusionGemma against `transformers`: its `generate` for answers, and its forward pass for reads."""

import json
import shutil
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers
from openai import BadRequestError
from safetensors.torch import load_file, save_file

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.backends.gemma import GemmaBackend
from lfm2_diffusion.cli import main
from lfm2_diffusion.models import hub
from lfm2_diffusion.request.prompt import Chat, Raw
from lfm2_diffusion.tasks.dispatch import lay_out_request
from lfm2_diffusion.tasks.read import ReadRequest
from lfm2_diffusion.tasks.sampling import Logprobs
from tests.gemma_checkpoint import EOS, MASK, THOUGHT_END, THOUGHT_START, TURN_END, WINDOW, small_gemma
from tests.serving import serve

QUESTION = "Is the sky blue?"
CHAT = [{"role": "user", "content": QUESTION}]
PROMPT = tuple(range(400, 430))
SEED_CANVAS = (500, 777, 0, 1200, TURN_END, 640, 0, 901, 450, 451, 452, 453, 454, 455)
LABELS = (410, 900, 1301)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_gemma(tmp_path_factory.mktemp("models") / "random-gemma")


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder, backend="float", threads=1)


@pytest.fixture(scope="module")
def library(folder):
    return transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(folder).requires_grad_(False)


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, backend="float", threads=1) as server:
        yield server


@pytest.fixture
def client(server, client_of):
    return client_of(server)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run(engine, read=None, prompt=PROMPT, listed_ids=(), stop_ids=(), constrained=False, spans=(), **fields):
    plan = engine.plan(
        Request(**{"seed": 0} | fields),
        Raw(prompt, bidirectional_spans=spans),
        read.lay_out if read else lay_out_request,
        logprobs=Logprobs(token_ids=listed_ids, constrained=constrained),
        stop_token_ids=stop_ids,
    )
    return list(engine.run(plan))


class Drafts(list):
    """A streamer that keeps the likeliest tokens of each pass."""

    def put_draft(self, value):
        self.append(value[0].tolist())

    def put(self, value):
        pass

    def end(self):
        pass


def generate(library, prompt, seed, length, **options):
    drafts = Drafts()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        written = library.generate(torch.tensor([prompt]), max_new_tokens=length, streamer=drafts, **options)
    return written.sequences[0, len(prompt) :].tolist(), drafts


def forward(library, prompt, canvas, **options):
    return library(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([canvas]), **options).logits[0]


def listed(frame):
    return torch.tensor([[logprob for _, logprob in choice.alternatives] for choice in frame.samples])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def likeliest_by_pass(frames):
    blocks = (frame.samples[slice(*frame.block)] for frame in frames)
    return [[choice.id for choice in block] for block in blocks if block and all(block)]


@pytest.mark.parametrize(
    ("schedule", "stops_early"),
    [
        ({}, False),
        ({"t_max": 2.0, "t_min": 0.1, "sampler_config": {"entropy_bound": 3.0}}, False),
        ({"stability_threshold": 0, "confidence_threshold": 1.0}, True),
        ({"max_denoising_steps": 24, "confidence_threshold": 1.0, "sampler_config": {"entropy_bound": 50.0}}, True),
    ],
)
def test_a_seed_gives_the_answer_of_generate_pass_by_pass(copy, schedule, stops_early):
    if "sampler_config" in schedule:
        schedule["sampler_config"]["_cls_name"] = "EntropyBoundSamplerConfig"
    edit(copy / "generation_config.json", **schedule)
    engine = load(copy, backend="float", threads=1)
    library = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(copy)
    for seed, prompt in enumerate([(2,), PROMPT]):
        ids, drafts = generate(library, prompt, seed, 48)
        frames = run(engine, prompt=prompt, max_tokens=48, seed=seed)
        assert list(frames[-1].ids) == ids
        assert likeliest_by_pass(frames) == drafts
        assert (len(drafts) < 3 * engine.config.scheme.steps) == stops_early


def test_a_prompt_of_several_passes_and_a_seed_canvas_give_the_answer_of_generate_up_to_its_end(engine, library):
    prompt, canvas = tuple(range(400, 1000)), (*SEED_CANVAS, 7, 8)
    ids, drafts = generate(library, prompt, 5, 48, decoder_input_ids=torch.tensor([canvas]), max_denoising_steps=3)
    frames = run(engine, ReadRequest(canvas=canvas, max_steps=3), prompt, max_tokens=48, seed=5)
    end = next(slot for slot, token in enumerate(ids) if token in (EOS, TURN_END))
    assert likeliest_by_pass(frames) == drafts
    assert (list(frames[-1].ids[:end]), frames[-1].completion_tokens) == (ids[:end], end)


def test_a_length_or_an_end_token_cuts_the_answer_and_does_not_change_it(engine, library):
    ids, _ = generate(library, PROMPT, 0, 32)
    for length in (1, 21):
        last = run(engine, max_tokens=length)[-1]
        assert (list(last.ids), last.finish_reason) == (ids[:length], "length")
    last = run(engine, max_tokens=64, stop_ids=(ids[20],))[-1]
    assert (last.completion_tokens, last.finish_reason) == (ids.index(ids[20]), "stop")
    assert last.text == engine.tokenizer.decode(ids[: last.completion_tokens])
    assert last.ids[32:] == (None,) * 32


def test_a_mask_token_that_the_model_wrote_is_text_to_the_next_block(engine, monkeypatch):
    """Its id is also the one that marks an unused slot."""
    prefilled, encode = [], GemmaBackend._encode
    monkeypatch.setattr(GemmaBackend, "_encode", lambda *given: prefilled.extend(given[-1].ids) or encode(*given))
    last = run(engine, listed_ids=(MASK, LABELS[0]), constrained=True, max_tokens=32, cache_salt="own")[-1]
    assert MASK in last.ids[:16]
    assert (last.completion_tokens, last.finish_reason, last.unused) == (32, "length", frozenset())
    assert prefilled == [*PROMPT, *last.ids[:16]]


def test_drafts_may_change_and_settled_text_only_grows(engine):
    frames = list(engine.generate(Request(prompt=QUESTION, max_tokens=40, seed=3)))
    taken_back = 0
    for before, frame in pairwise(frames):
        changed = [slot for slot, token in enumerate(frame.ids) if token != before.ids[slot]]
        assert all(frame.block[0] <= slot < frame.block[1] for slot in changed)
        assert list(frame.revealed) == [slot for slot in changed if frame.ids[slot] is not None]
        assert frame.text.startswith(before.text)
        taken_back += len(changed) - len(frame.revealed)
        for token, guess, choice in zip(frame.tokens, frame.guesses, frame.samples, strict=True):
            assert (guess is not None) == (token is None and choice is not None)
    assert taken_back
    assert "".join(frames[-1].tokens) == frames[-1].text != ""


def test_steps_threshold_order_and_block_size_take_effect(engine):
    assert len(likeliest_by_pass(run(engine, max_tokens=32, steps=4))) == 4
    assert {frame.block for frame in run(engine, max_tokens=10, block_size=4)} == {(0, 4), (4, 8), (8, 10)}
    surest, leftmost, eager = (
        next(frame for frame in run(engine, **fields) if frame.revealed)
        for fields in ({}, {"order": "left_to_right"}, {"threshold": 0.3})
    )
    assert leftmost.revealed == tuple(range(len(leftmost.revealed))) != surest.revealed
    assert set(eager.revealed) == {slot for slot in range(16) if eager.confidence[slot] >= 0.3} | {*surest.revealed}
    assert len(eager.revealed) > len(surest.revealed)


def test_the_model_sees_fixed_text_and_a_suffix_and_does_not_end_before_them(engine, monkeypatch):
    canvas = (500, None, None, 600, None, 700)
    usual = run(engine, canvas=canvas, max_tokens=6)[-1].ids
    last = run(engine, canvas=canvas, max_tokens=6, stop_ids=(usual[1], usual[2]))[-1]
    assert (last.completion_tokens, last.ids[0], last.ids[3], last.ids[5]) == (6, 500, 600, 700)

    seen, decode = [], GemmaBackend._decode
    monkeypatch.setattr(GemmaBackend, "_decode", lambda *given: seen.append(given[-1].ids) or decode(*given))
    list(engine.run(engine.plan(Request(canvas=canvas, max_tokens=6), Raw(PROMPT, suffix=" yes"))))
    assert {(ids[0], ids[3], ids[5], ids[6]) for ids in seen} == {(500, 600, 700, *engine.tokenizer.encode(" yes"))}


@pytest.mark.parametrize("prompt", [(2,), PROMPT])
@pytest.mark.parametrize("constrained", [False, True])
def test_a_read_is_the_forward_pass(engine, library, prompt, constrained):
    logits = forward(library, prompt, SEED_CANVAS)
    last = run(engine, ReadRequest(canvas=SEED_CANVAS, read_only=True), prompt, LABELS, constrained=constrained)[-1]
    if constrained:
        assert_close(listed(last), logits[:, LABELS].log_softmax(-1))
        assert list(last.ids) == [LABELS[best] for best in logits[:, LABELS].argmax(-1)]
    else:
        assert_close(listed(last), logits.log_softmax(-1)[:, LABELS])
        assert list(last.ids) == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("length", "spans"), [(30, ((3, 8),)), (30, ((0, 4), (4, 4 + 2 * WINDOW))), (300, ((250, 270), (290, 300)))]
)
def test_a_bidirectional_span_is_read_as_the_library_reads_an_image(engine, library, length, spans):
    prompt, groups = tuple(range(400, 400 + length)), torch.full((1, length), -1)
    for group, (start, stop) in enumerate(spans):
        groups[0, start:stop] = group
    masks = transformers.masking_utils.create_masks_for_generate(
        config=library.config.text_config,
        inputs_embeds=torch.empty(1, len(prompt), 0),
        attention_mask=None,
        cache=None,
        block_sequence_ids=groups,
    )
    expected = forward(library, prompt, SEED_CANVAS, attention_mask=masks).log_softmax(-1)[:, LABELS]
    plain, spanned = (
        listed(run(engine, ReadRequest(canvas=SEED_CANVAS, read_only=True), prompt, LABELS, spans=given)[-1])
        for given in ((), spans)
    )
    assert_close(spanned, expected)
    assert (plain - expected).abs().max() > 0.05


def test_pins_hold_through_the_steps_of_a_read(engine, library):
    """With one free slot and one label, the second pass has no chance in it."""
    pinned = tuple(slot for slot in range(len(SEED_CANVAS)) if slot != 1)
    second = [SEED_CANVAS[0], LABELS[0], *SEED_CANVAS[2:]]
    certain = torch.nn.functional.one_hot(torch.tensor([second]), library.config.text_config.vocab_size).log()
    read = ReadRequest(canvas=SEED_CANVAS, read_only=True, pinned=pinned, max_steps=2)
    logits, decode = [], GemmaBackend._decode
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GemmaBackend, "_decode", lambda *given: logits.append(decode(*given)) or logits[-1])
        assert list(run(engine, read, listed_ids=LABELS[:1], constrained=True)[-1].ids) == second
    assert_close(logits[1], forward(library, PROMPT, second, self_conditioning_logits=certain))

    whole = ReadRequest(canvas=SEED_CANVAS, read_only=True, pinned=(*pinned, 1), max_steps=4)
    last = run(engine, whole, listed_ids=LABELS)[-1]
    assert last.ids == SEED_CANVAS
    assert_close(listed(last), forward(library, PROMPT, SEED_CANVAS).log_softmax(-1)[:, LABELS])


def test_a_prompt_is_encoded_once_and_an_earlier_answer_changes_no_bit(engine, monkeypatch):
    read, prompt = ReadRequest(canvas=SEED_CANVAS, read_only=True), tuple(range(900, 1200))
    first = run(engine, read, prompt, LABELS)[-1].samples
    encoded, encode = [], GemmaBackend._encode
    monkeypatch.setattr(GemmaBackend, "_encode", lambda *given: encoded.append(given[-1].start) or encode(*given))
    assert (run(engine, read, prompt, LABELS)[-1].samples, encoded) == (first, [])
    for other in (prompt[:256], prompt[:280], (7, *prompt[1:]), (*prompt, 7)):
        run(engine, prompt=other, max_tokens=20, steps=2)
        assert run(engine, read, prompt, LABELS)[-1].samples == first


def test_bfloat16_as_on_a_gpu_reads_close_to_float32(engine, folder):
    rounded = replace(engine, backend=GemmaBackend(folder, torch.bfloat16, "cpu"))
    read = ReadRequest(canvas=SEED_CANVAS, read_only=True)
    errors = listed(run(rounded, read, listed_ids=LABELS)[-1]) - listed(run(engine, read, listed_ids=LABELS)[-1])
    assert 0 < errors.abs().median() < 0.5  # of log-probabilities that spread over tens
    assert run(rounded, max_tokens=20)[-1].finish_reason


def test_a_chat_gets_an_empty_thought_unless_it_thinks_or_reads(engine, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def theirs(**options):
        return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, **options)["input_ids"]

    def ours(**options):
        return list(engine.plan(Request(prompt=QUESTION), **options).prompt.ids)

    assert ours() == [*theirs(), THOUGHT_START, *tokenizer.encode("thought\n", add_special_tokens=False), THOUGHT_END]
    assert ours(prompt=Chat({"enable_thinking": True})) == theirs(enable_thinking=True)
    assert ours(lay_out=ReadRequest(canvas=SEED_CANVAS, read_only=True).lay_out) == theirs()
    assert engine.tokenizer.decode(ours()).endswith("model\n<|channel>thought\n<channel|>")


@pytest.mark.parametrize(
    ("command", "transformers_version", "sentence"),
    [
        (["chat", "Hi"], transformers.__version__, "no int8 form: set LFM2_BACKEND to float or cuda"),
        (["prepare"], transformers.__version__, "no int8 form"),
        (["check", "--backend", "float"], transformers.__version__, "nothing of ours to compare"),
        (["chat", "Hi", "--backend", "float"], None, "needs the library transformers: install"),
        (["chat", "Hi", "--backend", "float"], "5.9.0", "later transformers than 5.9.0"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_fetched(
    folder, monkeypatch, capsys, command, transformers_version, sentence
):
    fetched = []
    monkeypatch.setattr(hub, "cached", lambda *_: None)
    monkeypatch.setattr(hub, "download", lambda repo, revision, files, report: fetched.extend(files) or folder)
    if transformers_version:
        monkeypatch.setattr(sys.modules["transformers"], "__version__", transformers_version)
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)
    assert main([*command, "--model", "test/gemma"]) == 1
    assert sentence in capsys.readouterr().err.splitlines()[-1]
    assert fetched == ["config.json", "adapter_config.json"]


def test_prepare_needs_no_gpu(folder, monkeypatch, capsys):
    monkeypatch.setenv("LFM2_BACKEND", "cuda")
    assert main(["prepare", "--model", str(folder)]) == 0
    assert capsys.readouterr().out == f"random-gemma is ready in {folder}\n"


@pytest.mark.parametrize(
    ("name", "tensor", "sentence"),
    [
        ("model.encoder.language_model.layers.1.layer_scalar", None, "layers.1.layer_scalar is missing"),
        ("model.decoder.layers.0.router.scale", None, "layers.0.router.scale is missing"),
        ("model.decoder.norm.weight", torch.ones(5), "norm.weight has the wrong shape"),
        ("model.decoder.layers.2.layer_scalar", torch.ones(1), "layers.2.layer_scalar has no place"),
        ("model.decoder.norm.weight", torch.ones(32, dtype=torch.uint8), "unquantised"),
    ],
)
def test_a_wrong_tensor_is_refused_and_never_made_up(copy, name, tensor, sentence):
    tensors = load_file(copy / "model.safetensors") | {name: tensor}
    save_file({name: kept.clone() for name, kept in tensors.items() if kept is not None}, copy / "model.safetensors")
    with pytest.raises(LoadError, match=sentence):
        load(copy, backend="float", threads=1)


def test_a_wrong_config_or_tokenizer_is_refused(copy, toy_folder):
    edit(copy / "config.json", tie_word_embeddings="perhaps")
    with pytest.raises(LoadError, match=r"^transformers cannot load this checkpoint .*tie_word_embeddings"):
        load(copy, backend="float", threads=1)
    shutil.copy(toy_folder / "tokenizer.json", copy)
    with pytest.raises(LoadError, match="not DiffusionGemma's"):
        load(copy, backend="float", threads=1)


def test_shards_without_the_vision_tower_give_the_same_answer(engine, copy):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    shard_of = {name: f"model-{len(name) % 2}.safetensors" for name in tensors if "vision" not in name}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in shard_of if shard_of[name] == shard}, copy / shard)
    (copy / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    (copy / "model.safetensors").unlink()
    assert run(load(copy, backend="float", threads=1))[-1].ids == run(engine)[-1].ids


@pytest.mark.parametrize("fields", [{"temperature": 2}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_the_sampler_follows_the_request(engine, fields):
    def guesses(**fields):
        return [frame.samples for frame in engine.generate(Request(prompt=QUESTION, seed=3, **fields))]

    assert guesses(**fields) != guesses() == guesses(temperature=1)


def test_ndjson_streams_the_answer_of_generate(server, engine, library):
    ready = server.get("/api/ready").json()
    assert (ready["modes"], ready["mask_id"], ready["limits"]["tolerance"]) == (["diffusion"], MASK, [0, 0])
    # As the page asks: with every default spelt out.
    settings = {name: value for name, value in ready["defaults"].items() if name != "steps_per_token"}
    assert (settings["max_tokens"], settings["loop_penalty"], ready["limits"]["loop_penalty"]) == (1024, 0, [0, 0])
    settings |= {"max_tokens": 16, "steps": settings["steps"] // 64}
    first, *frames, done = server.generate(messages=CHAT, details=True, seed=3, **settings)
    ids, _ = generate(library, engine.plan(Request(prompt=QUESTION)).prompt.ids, 3, 16)
    assert (first["tokens"], first["settings"]) == ([None] * 16, settings | {"stop": []})
    assert all(
        (token is None) == (guess is not None)
        for token, guess in zip(*map(frames[1].get, ("tokens", "guesses")), strict=True)
    )
    assert (frames[-1]["ids"], "".join(frames[-1]["tokens"])) == (ids, done["text"])

    space = server.get("/api/generate", params={"prompt": QUESTION, "mnt": 20}).text.splitlines()
    assert json.loads(space[-1])["done"]
    assert server.post("/api/generate", {"prompt": QUESTION, "mode": "ar"}).json()["field"] == "mode"


def test_an_openai_stream_holds_settled_text_alone(client, engine):
    expected = [*engine.generate(Request(prompt=QUESTION, max_tokens=40, seed=3))][-1].text
    ask = {"model": "any", "messages": CHAT, "max_tokens": 40, "seed": 3}
    whole = client.chat.completions.create(**ask, logprobs=True).choices[0]
    assert (whole.message.content, len(whole.logprobs.content)) == (expected, 40)
    deltas = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**ask, stream=True)]
    assert ("".join(filter(None, deltas)), sum(map(bool, deltas))) == (expected, 3)
    chunks = list(client.chat.completions.create(**ask, stream=True, extra_body={"diffusing": True}))
    assert chunks[-2].choices[0].delta.content == expected


def test_the_openai_route_reads_with_pins_and_several_draws(client, library):
    def read(canvas, **options):
        xargs = {"diffusion_seed_canvas": canvas, "diffusion_read_only": True} | options
        extra = {"logprob_token_ids": LABELS, "return_tokens_as_token_ids": True, "vllm_xargs": xargs}
        reply = client.completions.create(model="any", prompt=PROMPT, logprobs=0, seed=9, extra_body=extra)
        return [choice.logprobs for choice in reply.choices]

    canvas = [SEED_CANVAS[0], MASK, *SEED_CANVAS[2:]]
    draws = read(canvas, diffusion_samples=3, diffusion_pinned=[0, 4])
    for seed, draw in enumerate(draws, start=9):
        noise = torch.randint(1500, (len(canvas),), generator=torch.Generator().manual_seed(seed))
        expected = forward(library, PROMPT, [canvas[0], int(noise[1]), *canvas[2:]]).log_softmax(-1)[:, LABELS]
        assert_close(
            torch.tensor([[row[f"token_id:{label}"] for label in LABELS] for row in draw.top_logprobs]), expected
        )
        assert (draw.tokens[0], draw.tokens[4]) == ("token_id:500", f"token_id:{TURN_END}")
    assert len({tuple(draw.token_logprobs) for draw in draws}) == 3
    with pytest.raises(BadRequestError, match="17 wide; the limit is 16"):
        read([0] * 17)
