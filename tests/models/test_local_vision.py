"""Images on LocalModel: a real vision model from the hub, and a tiny random network."""

import io
import sys

import anyio
import pytest

from meshflow import File, Message, ModelError, ToolCall
from meshflow.models._local import loading
from tests.models.test_local import agent, tokenizer, torch, transformers, watch  # noqa: F401

Image = pytest.importorskip("PIL.Image", reason="LocalModel needs the `local` extra")

pytestmark = pytest.mark.anyio

HUB_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKENS = 16
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|end|>{% endfor %}"
    "assistant:"
)


def as_file(image, kind="png", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return File(data.getvalue(), f"image/{kind}")


def square(colour):
    return Image.new("RGB", (64, 64), colour)


RED, BLUE = as_file(square("red")), as_file(square("blue"))


@pytest.mark.slow
@pytest.mark.timeout(300)  # it may have to download the model
@pytest.mark.parametrize(
    ("anyio_backend", "file", "colour"),
    [("asyncio", RED, "red"), ("trio", BLUE, "blue")],
    ids=["red", "blue"],
)
async def test_a_real_model_names_the_colour_of_a_square(file, colour):
    task = "What colour is this image? Answer in one word."
    result = await agent(HUB_MODEL, max_tokens=5).run(task, files=[file])
    assert (result.output.strip(" .").lower(), result.finish_reason) == (colour, "stop")
    assert 64 < result.usage.input_tokens < 128  # one tile


@pytest.fixture
def folder(tokenizer, tmp_path):  # noqa: F811
    tokenizer.save_pretrained(tmp_path)
    own = transformers.AutoTokenizer.from_pretrained(tmp_path)
    own.add_tokens(["<image>"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.5}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(
            vocab_size=len(own), max_position_embeddings=256, eos_token_id=own.eos_token_id, **sizes
        ),
        image_token_index=len(own) - 1,
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        own,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(tmp_path)
    return tmp_path


async def last_logits(folder, *files, task="Hi", history=()):
    """Those from which the reply's last token is chosen."""
    network, seen = (await loading.load(str(folder))).network, []
    with network.register_forward_hook(lambda _, __, out: seen.append(out.logits[0, -1].clone())):
        await agent(folder, max_tokens=1).run(task, files=files, history=history)
    return seen[-1]


async def test_reading_images_one_by_one_gives_what_transformers_gives_for_the_whole(folder):
    history = [Message("user", "x" * 70, files=[RED]), Message("assistant", "Yes")]
    ours = await last_logits(folder, BLUE, RED, history=history)
    text = (
        f"user:<image>{'x' * 70}<|end|>assistant:Yes<|end|>user:<image><image>Hi<|end|>assistant:"
    )
    images = [square(colour) for colour in ("red", "blue", "red")]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    network = (await loading.load(str(folder))).network
    theirs = network(**processor(text=text, images=images, return_tensors="pt")).logits[0, -1]
    assert torch.allclose(ours, theirs, atol=1e-3)
    swapped = await last_logits(folder, RED, BLUE, history=history)
    assert not torch.allclose(swapped, theirs, atol=1e-3)


async def test_a_photo_is_turned_upright(folder):
    upright, exif = square("red"), Image.Exif()
    upright.paste("blue", (0, 0, 64, 32))
    exif[0x0112] = 3  # the camera was upside down
    expected = await last_logits(folder, as_file(upright))
    assert torch.equal(await last_logits(folder, as_file(upright.rotate(180), exif=exif)), expected)
    assert not torch.equal(await last_logits(folder, as_file(upright.rotate(180))), expected)


async def test_a_scan_with_16_bits_of_grey_looks_as_it_does_with_8(folder):
    deep, plain = Image.new("I;16", (64, 64), 100 * 257), Image.new("L", (64, 64), 100)
    assert torch.equal(*[await last_logits(folder, as_file(image)) for image in (deep, plain)])


async def test_only_real_images_take_a_place_in_the_prompt(folder):
    passes = await watch(folder)
    history = [
        Message("user", "Look"),
        Message("assistant", tool_calls=[ToolCall("look", id="a")]),
        Message("tool", call_id="a", files=[RED]),
    ]
    result = await agent(folder, max_tokens=1).run("What is <image>?", history=history)
    tokens = [token for ids in passes for token in ids]
    assert tokens.count(max(tokens)) == IMAGE_TOKENS
    assert result.usage.input_tokens == len(tokens)


async def test_a_vision_model_answers_without_an_image(folder):
    await watch(folder)
    assert (await agent(folder, max_tokens=2).run("Hi")).output == "aa"


async def test_a_cancel_waits_for_one_image_and_not_for_the_rest(folder):
    def choose(step):
        if step == 1:
            anyio.from_thread.run_sync(stream.cancel)
        return 0

    passes = await watch(folder, choose)
    stream = agent(folder).stream_chunks("Hi", files=[RED] * 5)
    result = await stream.wait()
    assert (result.status, list(map(len, passes))) == ("cancelled", [len("user:"), IMAGE_TOKENS])
    assert result.usage.input_tokens == len("user:") + IMAGE_TOKENS


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([RED, File(b"<html>", "image/png", name="a.png")], "'a.png'.*no readable image"),
        ([File(RED.data[:60], "image/png")], "no readable image"),
        ([RED] * 1000, "too long.*over 261 tokens"),
    ],
)
async def test_a_bad_image_or_too_many_are_refused_before_any_pass(folder, files, cause):
    passes = await watch(folder)
    with pytest.raises(ModelError, match=cause):
        await agent(folder).run("Hi", files=files)
    assert passes == []


async def test_a_template_that_drops_images_is_refused(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("<image>", ""))
    with pytest.raises(ModelError, match="does not place every image"):
        await agent(folder).run("Hi", files=[RED])


async def test_a_model_that_needs_inputs_for_the_whole_prompt_is_refused(folder, monkeypatch):
    names = ["input_ids", "pixel_values", "image_grid_thw"]
    monkeypatch.setattr(transformers.LlavaProcessor, "model_input_names", names)
    with pytest.raises(ModelError, match="need image_grid_thw are not supported"):
        await agent(folder).run("Hi", files=[RED])


async def test_a_missing_pillow_is_named(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModelError, match=r"is not installed.*`local` extra"):
        await agent(folder).run("Hi", files=[RED])
