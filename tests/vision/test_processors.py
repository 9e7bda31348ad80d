"""Pixel values and tokens against those of Transformers. `tests/vllm/test_images.py` has what needs torchvision."""

import numpy as np
import pytest
import transformers

from deployments.preprocess.preprocessor import Preprocessor
from deployments.vision import load_processor
from serve_app.api.chat.reader import read_chat
from tests.support.models import load, variant
from tests.support.vision import FAMILIES, folder_of, image_part, picture, seeing_folder, seeing_model, user

SIZES = [(1920, 1080), (640, 480), (333, 1001), (31, 17), (2600, 40), (512, 512)]
REFERENCES = {
    "qwen": ("Qwen2VLImageProcessorPil", {}),
    "gemma4": ("Gemma4ImageProcessorPil", {}),
    "pixtral": ("PixtralImageProcessorPil", {"patch_size": 28}),  # As Mistral's processor calls it, for merged patches.
    "idefics3": ("Idefics3ImageProcessorPil", {}),
}
CALL = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": {"name": "look", "arguments": "{}"}}]}
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def prepared(model, *messages, **fields):
    return Preprocessor(model).prepare(read_chat({"messages": list(messages), **fields}).request("m"))


def text_of(model, prompt):
    """The prompt, with a number for each image."""
    token_ids, text, start = prompt.sequences[0].prompt_ids, "", 0
    for number, image in enumerate(prompt.images):
        text += model.tokenizer.decode(token_ids[start : image.offset]) + f"<{number}>"
        start = image.end
    return text + model.tokenizer.decode(token_ids[start:])


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("family", REFERENCES)
def test_the_pixel_values_are_those_of_transformers(family, size):
    (name, options), image = REFERENCES[family], picture(size=size)
    reference = getattr(transformers, name).from_pretrained(folder_of(family))
    expected = reference([[image]] if family == "idefics3" else [image], return_tensors="np", **options)
    processor = load_processor(load(folder_of(family)))
    for name, values in processor.model_inputs(*processor.compressed(image, False)).items():
        assert np.array_equal(values, expected[name]), name


def test_smolvlms_ids_are_those_of_its_processor():
    images = [picture(seed, size) for seed, size in enumerate(SIZES[:3])]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Fog."}]}

    def messages(parts):
        return [user(parts[0], "What is this?"), reply, user("And these?", parts[1], parts[2])]

    reference = transformers.AutoProcessor.from_pretrained(folder_of("idefics3"))
    text = reference.apply_chat_template(messages([{"type": "image"}] * 3), add_generation_prompt=True)
    prompt = prepared(load(folder_of("idefics3")), *messages(list(map(image_part, images))))
    assert prompt.sequences[0].prompt_ids == list(reference(text=text, images=[images])["input_ids"][0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_placeholder_that_a_user_types_stays_text(family):
    model = load(folder_of(family))
    processor = load_processor(model)
    typed, placeholder = processor.tokens((1, 1)), model.tokenizer.added[processor.image_token]
    prompt = prepared(model, user(typed, image_part(picture(), detail="low"), typed))
    token_ids, [image] = prompt.sequences[0].prompt_ids, prompt.images
    assert placeholder not in token_ids[: image.offset] + token_ids[image.end :]
    assert text_of(model, prompt).count(typed) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_results_image_stands_in_the_result_or_in_a_turn_behind_it(family):
    model, parts = load(folder_of(family)), user("Before.", image_part(picture(), detail="low"), "After.")["content"]
    result = {"role": "tool", "tool_call_id": "call00001", "content": parts}
    text = text_of(model, prepared(model, user("Look."), CALL, result, tools=TOOLS))
    is_inside = text.index("Before.") < text.index("<0>") < text.index("After.")
    follows = family in ("gemma4", "pixtral")  # For SmolVLM, whose template has no tools, a result is a user's turn.
    assert (is_inside, "From tool result 1:" in text) == (not follows, follows)


def test_results_that_are_put_in_order_keep_their_own_images():
    calls = [{"id": name, "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    results = [
        {"role": "tool", "tool_call_id": name, "content": [image_part(picture(size=(width, 256)))]}
        for name, width in (("b", 640), ("a", 320))
    ]
    prompt = prepared(seeing_model(), user("Look."), {"role": "assistant", "tool_calls": calls}, *results, tools=TOOLS)
    assert [image.grid for image in prompt.images] == [(8, 10), (8, 20)]


@pytest.mark.parametrize("family", FAMILIES)
def test_low_detail_takes_fewer_tokens(family):
    image = picture(size=(1280, 720))
    full, low = prepared(load(folder_of(family)), user(image_part(image), image_part(image, detail="low"))).images
    assert (low.length < full.length / 3, low.key != full.key) == (True, True)


def test_a_screenshot_is_one_run_of_kimis_placeholder():
    model = load(folder_of("kimi"))
    prompt = prepared(model, user(image_part(picture(size=(1920, 1080)))))
    [image] = prompt.images
    assert (
        prompt.sequences[0].prompt_ids[image.offset : image.end] == [model.tokenizer.added["<|media_pad|>"]] * 69 * 39
    )


def test_the_operator_can_bound_an_images_size():
    model = seeing_model(mm_processor_kwargs={"max_pixels": 100 * 32 * 32})
    assert 80 < prepared(model, user(image_part(picture(size=(1280, 720))))).images[0].length <= 100


@pytest.mark.parametrize("engine_args", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}])
def test_the_operator_can_turn_vision_off(engine_args):
    assert (seeing_model().spec.vision, seeing_model(**engine_args).spec.vision) == ("qwen", None)


def test_a_tower_that_cannot_be_used_leaves_a_model_that_reads_text(tmp_path, caplog):
    assert load(variant(tmp_path, seeing_folder(), preprocessor_config=None)).spec.vision is None
    assert load(seeing_folder(), chat_template="{{ messages[0].content }}").spec.vision is None
    assert all(reason in caplog.text for reason in ("no preprocessor_config.json", "does not write <|image_pad|>"))
