"""Causal chat models without a denoiser, on random weights. `transformers` on the same folder is the oracle."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lfm2_diffusion import LoadError, Request, load
from lfm2_diffusion.cli import main
from lfm2_diffusion.engine.loading import load_engine
from lfm2_diffusion.models import causal as family
from lfm2_diffusion.request.prompt import Chat, Raw
from lfm2_diffusion.settings import Settings
from tests.causal_checkpoints import LLAMA2, LLAMA3_ROPE, TEMPLATES, TYPES, ZEPHYR, write, write_sentencepiece
from tests.checkpoints import edit_config, edit_tensors, read
from tests.passes import causal, float_backend, relative_error, run, some_ids
from tests.serving import serve

MODES = ("ar", "speculative")
CONVERT = "`lfm2-diffusion convert MODEL OUT`"
ASKED = "Tell me of the sea, the sea, the sea."
CHATS = [
    [("user", "Why is the sky blue? 🦊")],
    [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello!\n\n  Two  spaces"), ("user", "naïve 1234 世界")],
    [("user", "Hi"), ("assistant", "<think>\nHm.\n</think>\n\nHello"), ("user", "And?")],
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The last has a tokenizer that puts a space before a text."""
    root = tmp_path_factory.mktemp("causal")
    for name in TYPES:
        write(root / name, name)
    write(root / "llama2", "llama", rope_parameters=None, bos_token_id=1, eos_token_id=2)
    write_sentencepiece(root / "llama2", "prepend")
    return root


@pytest.fixture(scope="module", params=[*TYPES, "llama2"])
def folder(request, folders):
    return folders / request.param


@pytest.fixture(scope="module")
def engine(folder):
    return load(folder, backend="int8", threads=1)


@pytest.fixture
def copy_of(folders, tmp_path):
    return lambda name: shutil.copytree(folders / name, tmp_path / name)


def stock_of(folder):
    return AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def stock_prompt(folder, turns, **options):
    messages = [{"role": role, "content": content} for role, content in turns]
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **options).input_ids


def edit_tokenizer_config(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_logits_match(folder):
    ids = some_ids(100)
    found = run(float_backend(read(folder)), causal(ids[:70]), causal(ids[70:], 70))
    expected = stock_of(folder)(torch.tensor([ids])).logits[0, :, : found.shape[1]]
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


def in_both_modes(engine, prompt=None, **fields):
    """The last frame, on which the modes agree."""
    plain, drafted = ([*engine.run(engine.plan(Request(mode=mode, **fields), prompt))][-1] for mode in MODES)
    assert (drafted.ids, drafted.text, drafted.finish_reason) == (plain.ids, plain.text, plain.finish_reason)
    return plain


def asked(engine, **fields):
    return in_both_modes(engine, messages=[{"role": "user", "content": ASKED}], **fields)


# The network


def test_logits_match_transformers(folder):
    assert_logits_match(folder)


def test_int8_is_close(folder, engine):
    ids = engine.tokenizer.encode(ASKED * 3)
    found = run(engine.backend, causal(ids))
    assert relative_error(found, stock_of(folder)(torch.tensor([ids])).logits[0, :, : found.shape[1]]) < 0.1
    assert engine.fidelity.causal.mean_kl < 0.03 and engine.fidelity.denoising is None


def test_greedy_text_is_that_of_transformers(folder):
    engine, prompt = load(folder, backend="float", threads=1), stock_prompt(folder, CHATS[0])
    filler = list(range(engine.config.vocab_size, 700))
    varied = {"repetition_penalty": 9.0}  # or random weights repeat one token
    ids = stock_of(folder).generate(torch.tensor([prompt]), max_new_tokens=24, suppress_tokens=filler, **varied)
    expected = ids[0, len(prompt) :].tolist()
    last = engine.answer(Request(prompt=CHATS[0][0][1], max_tokens=24, mode="ar", **varied))
    assert list(last.ids[: len(expected)]) == expected and len(set(expected)) > 4


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("llama", ["rope_parameters"], {"rope_scaling": LLAMA3_ROPE | {"factor": 32.0}}),
        ("llama", ["rope_parameters"], {"rope_theta": 3e4, "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", [], {"rope_scaling": {}, "original_max_position_embeddings": 16}),
        ("llama", ["rope_parameters", "rms_norm_eps", "head_dim", "max_position_embeddings", "hidden_act"], {}),
        ("llama", [], {"rope_interleaved": False, "partial_rotary_factor": 1.0, "pretraining_tp": 2}),
        ("qwen2", ["rope_parameters", "rms_norm_eps", "layer_types"], {"sliding_window": 8, "attention_bias": True}),
        ("qwen3", [], {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}}),
    ],
)
def test_a_config_is_followed_as_transformers_follows_it(copy_of, name, without, changes):
    edit_config(folder := copy_of(name), without, **changes)
    assert_logits_match(folder)


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.parametrize("key_heads", [{}, {"num_key_value_heads": None}])
def test_missing_keys_have_the_defaults_of_transformers(name, key_heads):
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 64} | key_heads
    found, expected = getattr(family, f"{name.title()}Config")(**sizes), AutoConfig.for_model(name, **sizes)
    for key in ("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings"):
        assert getattr(found, key) == getattr(expected, key), key
    assert found.head_size == getattr(expected, "head_dim", 4)


def test_stored_rotary_frequencies_are_ignored_as_in_transformers(copy_of):
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_tensors(folder := copy_of("llama"), lambda tensors: tensors | old)
    assert_logits_match(folder)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention_bias", True),
        ("llama", "mlp_bias", True),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "rope_parameters", {"partial_rotary_factor": 0.5}),
        ("llama", "rope_parameters", {"full_attention": {"rope_theta": 5e5}}),
        ("llama", "rope_parameters", LLAMA3_ROPE | {"high_freq_factor": 1.0}),
        ("llama", "rope_scaling", {"type": "dynamic", "factor": 2.0}),
        ("llama", "rope_scaling", {"rope_type": "longrope"}),
        ("llama", "rope_scaling", {"rope_type": "yarn", "factor": 2.0, "truncate": False}),
        ("llama", "sliding_window", 8),
        ("llama", "hidden_act", "gelu"),
        ("llama", "is_causal", False),
        ("qwen2", "use_sliding_window", True),
        ("qwen2", "quantization_config", {"quant_method": "awq"}),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "attention_bias", True),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(copy_of, name, key, value):
    edit_config(folder := copy_of(name), **{key: value})
    with pytest.raises(LoadError, match=f"(we can run|quantised with \\w+) \\({key}"):
        read(folder)


@pytest.mark.parametrize("kind", ["granite", "smollm3", "mistral", "qwen3_moe"])
def test_another_type_is_refused_with_those_that_work(copy_of, kind):
    edit_config(folder := copy_of("llama"), model_type=kind)
    with pytest.raises(LoadError, match=f"type '{kind}' .* llama, qwen2, qwen3"):
        read(folder)


# Tokenizers and templates


@pytest.mark.parametrize("turns", CHATS)
def test_a_prompt_is_that_of_transformers(folder, turns):
    assert read(folder).chat.encode(turns, {}) == stock_prompt(folder, turns)


def test_a_begun_answer_is_that_of_transformers(folder):
    turns = [("user", "Hi"), ("assistant", "The sea is")]
    assert read(folder).chat.encode(turns, {}, True) == stock_prompt(folder, turns, continue_final_message=True)


def test_the_start_token_comes_once(folders):
    engine = load(folders / "llama", backend="float")
    [start] = engine.tokenizer.bos_token_ids
    for prompt, request in [(None, Request(prompt="Hi")), *((Raw(x), Request()) for x in ("A", "<|begin_of_text|>A"))]:
        ids = engine.plan(request, prompt).prompt.ids
        assert ids[0] == start and ids.count(start) == 1


@pytest.mark.parametrize("template", [ZEPHYR, LLAMA2], ids=["zephyr", "llama2"])
@pytest.mark.parametrize(
    ("form", "config"),
    [
        *((form, {}) for form in ("prepend", "first", "always", "never")),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
        ("prepend", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("first", {"tokenizer_class": "LlamaTokenizer"}),
        ("first", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    ],
)
def test_a_tokenizer_that_prepends_a_space_gives_the_ids_of_transformers(copy_of, template, form, config):
    write_sentencepiece(folder := copy_of("llama2"), form, chat_template=template, **config)
    checkpoint, stock = read(folder), AutoTokenizer.from_pretrained(folder)
    for turns in CHATS:
        assert checkpoint.chat.encode(turns, {}) == stock_prompt(folder, turns)
    tokenizer = checkpoint.tokenizer
    for text in ("The sea", "\nThe 🦊", "The</s>sea is"):
        assert tokenizer.encode_raw(text, True) == stock(text).input_ids
        assert b"".join(tokenizer.spell_out(tokenizer.encode_raw(text, True))).decode() == text
    for text in ("sea", " sea", "  sea ", ".", "世界</s>"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_token_that_swallows_spaces_does_so_as_in_transformers(copy_of):
    path = (folder := copy_of("llama")) / "tokenizer.json"
    stored = json.loads(path.read_text())
    stored["added_tokens"] = [token | {"lstrip": True, "rstrip": True} for token in stored["added_tokens"]]
    path.write_text(json.dumps(stored))
    edit_tokenizer_config(folder, added_tokens_decoder={token.pop("id"): token for token in stored["added_tokens"]})
    assert read(folder).chat.encode(CHATS[1], {}) == stock_prompt(folder, CHATS[1])


def test_a_template_is_told_that_there_are_no_tools(copy_of):
    template = "{% if tools is not none %}Call a tool.{% endif %}" + TEMPLATES["qwen2"]
    edit_tokenizer_config(folder := copy_of("qwen2"), chat_template=template)
    assert read(folder).chat.encode(CHATS[0], {}) == stock_prompt(folder, CHATS[0])


def test_the_end_of_a_turn_ends_an_answer_though_no_config_names_it(copy_of):
    folder = copy_of("llama")
    (folder / "generation_config.json").unlink()
    edit_config(folder, ["eos_token_id"])
    edit_tokenizer_config(folder, eos_token="<|end_of_text|>")
    checkpoint = read(folder)
    assert list(map(checkpoint.tokenizer.piece, checkpoint.config.eos_token_ids)) == ["<|eot_id|>", "<|end_of_text|>"]


def test_a_model_without_a_chat_template_is_told_so(copy_of):
    edit_tokenizer_config(folder := copy_of("qwen2"), chat_template=None)
    with pytest.raises(LoadError, match=r"no chat template.* instruct version"):
        read(folder)


def test_qwen3_thinks_with_room_unless_told_not_to_or_given_a_form(folders):
    folder = folders / "qwen3"
    engine = load(folder, backend="float")
    thinking, direct = (tuple(stock_prompt(folder, [("user", "Hi")], enable_thinking=on)) for on in (True, False))

    def prompt_of(options=(), **fields):
        return engine.plan(Request(prompt="Hi", **fields), Chat(dict(options))).prompt.ids

    assert prompt_of() == prompt_of(canvas=[300, 301], max_tokens=9) == thinking != direct
    assert prompt_of({"enable_thinking": False}) == prompt_of(canvas=["The"], max_tokens=9) == direct
    assert prompt_of(structured_outputs={"regex": "a+"}) == direct
    assert prompt_of(structured_outputs={"choice": ["a", "b"]})[: len(direct)] == direct
    assert engine.tokenizer.decode(prompt_of(template="It is ___.")).endswith("</think>\n\n")
    assert [len(engine.plan(Request(prompt="Hi", steps=steps)).canvas) for steps in (None, 1024)] == [2048, 1024]
    assert read(folders / "qwen2").config.max_tokens == 64


def test_a_thought_that_the_template_opens_is_closed_before_a_form(copy_of):
    template = TEMPLATES["qwen2"] + "{% if add_generation_prompt %}{{ '<think>\n' }}{% endif %}"
    edit_tokenizer_config(folder := copy_of("qwen3"), chat_template=template)
    engine = load(folder, backend="float")
    free, formed = (engine.plan(Request(prompt="Hi", structured_outputs=spec)) for spec in (None, {"regex": "a+"}))
    assert engine.tokenizer.decode(free.prompt.ids).endswith("<think>\n") and len(free.canvas) == 2048
    assert engine.tokenizer.decode(formed.prompt.ids).endswith("<think>\n\n</think>\n\n")


# Tasks


@pytest.mark.parametrize("fields", [{}, {"temperature": 1.5, "seed": 3}, {"frequency_penalty": -2}])
def test_speculation_writes_the_tokens_of_ar(engine, fields):
    assert asked(engine, max_tokens=40, ignore_eos=True, **fields).completion_tokens > 30


def test_a_repeated_text_takes_fewer_passes(engine):
    ask = {"prompt": ASKED, "max_tokens": 40, "logit_bias": {300: 100}}
    plain, drafted = (engine.answer(Request(**ask, mode=mode)) for mode in MODES)
    assert drafted.ids == plain.ids == (300,) * 40 and drafted.step < plain.step / 2


def test_a_grammar_holds_to_the_byte(engine):
    pattern = r"id-[a-z]{3} é [0-9]{2}"
    assert re.fullmatch(pattern, asked(engine, structured_outputs={"regex": pattern}).text)
    schema = {"type": "object", "properties": {"is wet": {"type": "boolean"}}, "required": ["is wet"]}
    last = asked(engine, structured_outputs={"json": schema | {"additionalProperties": False}})
    assert last.text in ('{"is wet": true}', '{"is wet": false}') and last.finish_reason == "stop"


def test_labels_are_chosen_and_scored(engine):
    assert asked(engine, structured_outputs={"choice": ["wet", "very dry"]}).text in ("wet", "very dry")
    [result] = engine.classify("Is it wet?", ["yes", "no"], ["The sea"])
    assert sum(result["scores"].values()) == pytest.approx(1) and result["label"] in ("yes", "no")


def test_gaps_are_filled_between_their_fixed_text(engine):
    last = asked(engine, canvas=["The ", {"choice": ["sea", "sky"]}, "'s un", {"regex": "[a-z]{2}"}, "."])
    first, second = last.gaps
    assert re.fullmatch(f"The {first}'s un ?{second}\\.", last.text)
    assert first in ("sea", "sky") and {last.ids[slot] for slot in last.unused} == {engine.config.blank_id}


def test_a_middle_is_written_before_a_suffix(engine):
    last = in_both_modes(engine, Raw("The sea", suffix=" today."), max_tokens=4)
    assert last.text.strip() and not last.text.endswith(" ")


def test_a_fixed_prefix_is_continued_as_it_was_written(engine):
    whole = asked(engine, max_tokens=12, ignore_eos=True)
    assert asked(engine, canvas=whole.ids[:5], max_tokens=12, ignore_eos=True).ids == whole.ids


def test_masks_before_fixed_text_are_filled_and_do_not_end_the_answer(engine):
    ends = {engine.config.eos_token_ids[0]: 100, 300: 90}
    last = asked(engine, canvas=["The", None, engine.config.blank_id, " is wet."], logit_bias=ends)
    assert last.text == f"The{engine.tokenizer.decode([300, 300])} is wet."


@pytest.mark.parametrize(
    ("name", "refused", "honoured"),
    [
        ("mode", "diffusion", "ar"),
        ("steps", 7, 8),
        ("block_size", 8, 1),
        ("threshold", 0.9, 1),
        ("tolerance", 0.1, 1),
        ("order", "random", "left_to_right"),
    ],
)
def test_what_needs_a_denoiser_is_refused_with_the_command(engine, name, refused, honoured):
    with pytest.raises(ValueError, match=f"{CONVERT}.* {name} "):
        engine.answer(Request(prompt=ASKED, max_tokens=8, **{name: refused}))
    assert engine.answer(Request(prompt=ASKED, max_tokens=8, **{name: honoured})).ids == asked(engine, max_tokens=8).ids


# Over HTTP, and from the command line


@pytest.fixture(scope="module")
def server(folders):
    with serve(folders / "llama2", threads=1, backend="int8") as server:
        yield server


@pytest.mark.parametrize("mode", MODES)
def test_the_tasks_work_over_http(server, client_of, mode):
    client, messages = client_of(server), [{"role": "user", "content": ASKED}]

    def chat(**fields):
        reply = client.chat.completions.create(model="", messages=messages, extra_body={"mode": mode} | fields)
        return reply.choices[0]

    assert re.fullmatch("[a-z]{3}!", chat(structured_outputs={"regex": "[a-z]{3}!"}).message.content)
    assert chat(structured_outputs={"choice": ["wet", "dry"]}).message.content in ("wet", "dry")
    filled = chat(canvas=["It is ", {"choice": ["wet", "dry"]}, "."], logprobs=True, top_logprobs=2)
    assert filled.message.content in ("It is wet.", "It is dry.")
    assert "".join(one.token for one in filled.logprobs.content) == filled.message.content

    usual = {"model": "", "prompt": "The sea", "max_tokens": 4, "temperature": 0, "extra_body": {"mode": mode}}
    plain, echoed = (client.completions.create(**usual, echo=echo, logprobs=1).choices[0] for echo in (False, True))
    assert echoed.text == "The sea" + plain.text and None not in echoed.logprobs.token_logprobs[1:]
    assert client.completions.create(**usual, suffix=" today.").choices[0].text

    *_, last, done = server.generate(prompt=ASKED, canvas=["The", None, " is wet."], mode=mode, details=True)
    assert re.fullmatch("(?s)The.* is wet\\.", done["text"]) and None not in last["ids"]


def test_frame_0_can_be_sent_back_as_a_request(server):
    for task in ({"max_tokens": 6}, {"template": "It is ___."}):
        first, *_, done = server.generate(prompt=ASKED, **task)
        assert server.generate(prompt=ASKED, **task | first["settings"])[-1]["text"] == done["text"]


def test_the_spaces_query_is_clamped_to_writing_from_the_left(server):
    reply = server.get("/api/generate", params={"prompt": ASKED, "mnt": 16, "steps": 8, "blk": 16, "tau": 90})
    assert json.loads([*reply.iter_lines()][-1])["text"] == server.generate(prompt=ASKED, max_tokens=16)[-1]["text"]


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/api/generate", {"mode": "diffusion"}),
        ("/v1/completions", {"mode": "diffusion"}),
        ("/v1/completions", {"vllm_xargs": {"diffusion_canvas_length": 2, "diffusion_read_only": True}}),
    ],
)
def test_diffusion_and_reads_are_400s_that_name_the_command(server, route, fields):
    reply = server.post(route, {"prompt": ASKED} | fields)
    assert reply.status_code == 400 and CONVERT in reply.text


def test_diffusion_as_the_default_mode_is_refused_with_the_command(folders):
    with pytest.raises(LoadError, match=f"{CONVERT}.* set LFM2_MODE to ar or speculative"):
        load_engine(Settings.read({"model": str(folders / "llama"), "mode": "diffusion"}))


def test_the_commands_run(folders, tmp_path, capsys):
    def output_of(command, *arguments):
        assert main([command, "--model", str(folders / "qwen2"), "--threads", "1", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    assert "qwen2 is ready" in output_of("prepare")
    assert [answer["mode"] for answer in json.loads(output_of("bench", "--json"))["answers"]] == list(MODES)
    assert output_of("chat", "--choice", "wet", "--choice", "dry", ASKED).strip() in ("wet", "dry")
    assert json.loads(output_of("chat", "--json", "--max-tokens", 4, ASKED).splitlines()[-1])["done"]
    (tmp_path / "in.txt").write_text("One\nTwo\n")
    output_of("batch", tmp_path / "in.txt", tmp_path / "out.jsonl", "--regex", "[ab]{2}")
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [len(line["text"]) for line in lines] == [2, 2]


def test_check_measures_the_causal_passes_alone(folders, capsys):
    with pytest.raises(SystemExit, match="no simple question right"):  # the weights are random
        main(["check", "--model", str(folders / "qwen3"), "--threads", "1"])
    report = capsys.readouterr().out
    assert re.search(r"causal +\d{4}", report) and "denoising" not in report
