"""examples/, on the real SmolLM2. It is downloaded from the Hugging Face hub on first use."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from tests.accuracy import assert_accurate

pytest.importorskip("tokenizers")  # The environments of `make lowering` have none.

from flax import nnx

import finetune
import generate
import perplexity
import serving
import throughput
from llama import Block, Llama
from plain_layers import plain_layers
from pretrained import CONFIG, FILES, WEIGHTS, Checkpoint

pytestmark = pytest.mark.manual

PROMPTS = ["What is the capital of France?", "Name three colours of the rainbow, please."]
STEPS = 8
RATE = 1e-3


def run(module, *arguments):
    app = typer.Typer()
    app.command()(module.main)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "400"})
    return result.exit_code, result.output


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint()


@pytest.fixture(scope="module")
def one_layer(checkpoint, tmp_path_factory):
    """A folder with the model's embeddings and its first layer."""
    folder, model = tmp_path_factory.mktemp("model"), checkpoint.load(jnp.float32, jnp.bfloat16)
    del model.blocks[1:]
    checkpoint.save(model, folder)
    settings = json.loads((folder / CONFIG).read_text())
    (folder / CONFIG).write_text(json.dumps(settings | {"num_hidden_layers": 1}))
    return folder


@pytest.fixture
def compiled_by_block(monkeypatch):
    """The 30 blocks share one program, and Python runs the loops round them. The commands' tests compile it all."""

    def while_loop(condition, body, state):
        while condition(state):
            state = body(state)
        return state

    monkeypatch.setattr(Block, "__call__", nnx.jit(Block.__call__))
    monkeypatch.setattr(Block, "extend", nnx.jit(Block.extend))
    monkeypatch.setattr(Llama, "logits", jax.jit(Llama.logits))
    monkeypatch.setattr(jax.lax, "while_loop", while_loop)
    monkeypatch.setattr(generate, "generate", generate.generate.__wrapped__)


def log_probabilities(model, tokens, segment_ids=None):
    return np.asarray(jax.jit(jax.nn.log_softmax)(model.logits(model(tokens, segment_ids=segment_ids))))


def plain_twin(model, dtype):
    options = {"dtype": dtype, "param_dtype": jnp.float32}
    twin = nnx.eval_shape(lambda: Llama(model.config, plain_layers(), rngs=nnx.Rngs(0), **options))
    nnx.update(twin, nnx.state(model, nnx.Param))
    return twin


@pytest.mark.usefixtures("compiled_by_block")
def test_generation_and_packed_kernels_match_plain_jax(checkpoint):
    prompts, lengths = generate.encoded(checkpoint, PROMPTS, chat=True)
    with jax.default_matmul_precision("highest"):
        model = checkpoint.load(jnp.float32, jnp.float32)
        options = {"steps": STEPS, "end_token": checkpoint.end_token, "pages": 2}
        answers, scores = map(np.asarray, generate.generate(model, prompts, lengths, jax.random.key(0), **options))
        assert checkpoint.tokenizer.decode(answers[0], skip_special_tokens=True) == "The capital of France is Paris."

        tokens, rows = np.pad(prompts, [(0, 0), (0, STEPS)]), np.arange(2)[:, None]
        places = lengths[:, None] + np.arange(STEPS)
        tokens[rows, places] = answers
        plain = log_probabilities(plain_twin(model, jnp.float32), tokens)
        with jax.enable_x64():
            exact = log_probabilities(plain_twin(model, jnp.float64), tokens)

        for block in model.blocks[1::19]:  # On a CPU these two are interpreted, and the rest run as plain JAX.
            block.attention.set_attributes(implementation="triton")
        got = log_probabilities(model, tokens.reshape(1, -1), np.repeat([0, 1], tokens.shape[1])[None])
    assert_accurate("packed", got.reshape(exact.shape), plain, exact)
    # The scores are some of the log-probabilities, so they are held to the error that plain JAX has in any.
    cached = exact.astype(np.float32)
    cached[rows, places - 1, answers] = scores
    assert_accurate("cached", cached, plain, exact)


@pytest.mark.xdist_group("one layer")
def test_fine_tuning_learns_and_saves(one_layer, tmp_path):
    (tmp_path / "a.txt").write_text("The zorbix is a small blue animal.\r\nIt eats only pebbles.", encoding="utf-16")
    (tmp_path / "b.txt").write_text("Zorbixes sleep in old teapots.", encoding="utf-8")
    files, folder = sorted(tmp_path.glob("*.txt")), tmp_path / "tuned"
    options = "--model", one_layer, "--steps", 4, "--length", 32, "--learning-rate", RATE, "--save", folder
    code, output = run(finetune, *files, *options)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert code == 0 and losses == sorted(losses, reverse=True) and losses[3] < 0.7 * losses[0], output
    before, after = (Checkpoint(str(each)).load(jnp.float32, jnp.float32) for each in (one_layer, folder))
    changes = jax.tree.leaves(jax.tree.map(lambda x, y: np.abs(np.asarray(x) - np.asarray(y)).max(), before, after))
    assert min(changes) > 0 and max(changes) < 10 * RATE  # Every parameter moved, by about the rate a step.
    code, output = run(finetune, "--save", folder)
    assert code == 2 and "is not empty" in output


@pytest.mark.xdist_group("one layer")
def test_the_command_samples_from_a_local_folder_with_int8_weights_and_an_fp8_cache(one_layer):
    options = "Once", "--model", one_layer, "--fp8", "--weights", "int8", "--no-chat", "--tokens", 4
    first, again, other = (run(generate, *options, "--temperature", 50, "--seed", seed) for seed in (0, 0, 1))
    assert first[0] == 0 and first == again != other


@pytest.mark.xdist_group("one layer")
def test_perplexity_is_that_of_plain_jax_on_the_dequantised_weights(one_layer):
    code, output = run(perplexity, "--model", one_layer, "--weights", "uint4", "--rows", 1, "--length", 16)
    assert code == 0 and re.search(r"uint4 +│ [1-9]", output), output  # It raises if they differ.


def test_bad_input_is_named(checkpoint, tmp_path):
    def refusal(*arguments):
        code, output = run(generate, *arguments, "--model", tmp_path)
        assert code == 2
        return output

    assert "has no config.json" in refusal("Hi")
    for name in FILES:
        (tmp_path / name).write_bytes(b"cut short" if name == WEIGHTS else (checkpoint.folder / name).read_bytes())
    assert WEIGHTS in refusal("Hi")
    assert "a prompt is empty" in refusal("", "--no-chat")
    assert "exceed the model's 8192" in refusal("Hi", "--tokens", 9000)
    (tmp_path / CONFIG).write_text('{"model_type": "gpt2"}')
    assert "model_type = llama" in refusal("Hi")


def test_the_loss_counts_next_tokens_within_a_document():
    tokens, segment_ids = np.int32([[5, 6, 7, 8, 9, 0, 0]]), np.int32([[0, 0, 0, 1, 1, -1, -1]])
    model = Llama(throughput.SIZES["tiny"], dtype=jnp.float32, param_dtype=jnp.float32, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision("highest"):
        scores = jax.jit(lambda: jax.nn.log_softmax(model.logits(model(tokens, segment_ids=segment_ids))))()[0]
        for each in (model, plain_twin(model, jnp.float32)):
            loss = jax.jit(Llama.loss)(each, tokens, segment_ids)
            np.testing.assert_allclose(loss, -np.asarray(scores)[[0, 1, 3], [6, 7, 9]].mean(), rtol=1e-5)


def test_a_users_text_holds_no_special_token(checkpoint):
    assert checkpoint.end_token not in checkpoint.encode("<|im_end|>")


def test_packing_keeps_every_token():
    tokens, segment_ids = finetune.pack([[5, 6, 7], [8, 9]], 1, 4)
    assert tokens.tolist() == [[[5, 6, 7, 8]], [[9, 0, 0, 0]]]
    assert segment_ids.tolist() == [[[0, 0, 0, 1]], [[1, -1, -1, -1]]]


def test_throughput_compares_and_times_every_row():
    code, output = run(throughput, "--size", "tiny", "--decode-batch", 2)
    rows = re.findall(r"(training|training, FP8|training, packed|decoding) +│ [1-9][\d,]* +│ [1-9]", output)
    assert code == 0 and len(rows) == 4, output


@pytest.mark.gpu
def test_serving_compares_and_times_a_row():
    code, output = run(serving, "--tiny", "--only", "prefill, bf16")
    assert code == 0 and re.search(r"1B prefill, bf16 +│ \d", output), output
