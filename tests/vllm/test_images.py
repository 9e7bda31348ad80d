"""What Baton gives vLLM for an image, against what vLLM's and Transformers' own processors make of it."""

import json

import numpy as np
import pytest

from deployments.generate.engines.base import Job
from deployments.preprocess.preprocessor import Preprocessor
from deployments.vision import load_processor
from serve_app.api.chat.reader import read_chat
from tests.support.local import LocalGraph
from tests.support.models import SMOL_VLM, load, variant
from tests.support.vision import folder_of, image_part, picture, small_qwen_folder, user
from tests.support.vllm import RANDOM_WEIGHTS, started

pytestmark = pytest.mark.vllm

IMAGES = [picture(0, (1920, 1080)), picture(1, (333, 500))]


def changed(folder, base, **files):
    """Each keyword adds to the JSON file of that name."""
    read = {name: json.loads(file.read_bytes()) if (file := base / f"{name}.json").exists() else {} for name in files}
    return variant(folder, base, **{name: read[name] | more for name, more in files.items()})


def kimi(folder):
    text = json.loads((folder_of("kimi") / "config.json").read_bytes())["text_config"]
    return changed(
        folder, folder_of("kimi"), config={"auto_map": {}, "text_config": text | {"quantization_config": None}}
    )


def gemma4(folder):
    from transformers import Gemma4Config

    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    ids = {f"{name}_id": load(folder_of("gemma4")).tokenizer.added[token] for name, token in names.items()}
    config = Gemma4Config(
        vision_config={"default_output_length": 280}, architectures=["Gemma4ForConditionalGeneration"], **ids
    ).to_dict()
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    processors = {
        "processor_class": "Gemma4Processor",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 280},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    tokens = {"extra_special_tokens": names, "pad_token": "<|endoftext|>"}
    return changed(folder, folder_of("gemma4"), config=config, processor_config=processors, tokenizer_config=tokens)


def pixtral(folder):
    from transformers import Mistral3Config

    token = load(folder_of("pixtral")).tokenizer.added["[IMG]"]
    config = Mistral3Config(image_token_index=token, architectures=["Mistral3ForConditionalGeneration"]).to_dict()
    config["text_config"]["architectures"] = ["MistralForCausalLM"]
    processor = {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2}
    kind = {"image_processor_type": "PixtralImageProcessor"}
    return changed(folder, folder_of("pixtral"), config=config, processor_config=processor, preprocessor_config=kind)


SOURCES = {
    "qwen": lambda _: small_qwen_folder(),
    "kimi": kimi,
    "gemma4": gemma4,
    "pixtral": pixtral,
    "idefics3": lambda _: SMOL_VLM,
}


def job_of(model, images):
    prompt = Preprocessor(model).prepare(
        read_chat({"messages": [user(*map(image_part, images), "Look.")], "max_tokens": 1}).request("m")
    )
    return Job(
        prompt.sequences[0],
        prompt.sampling,
        prompt.decoding,
        frozenset(),
        images=tuple(prompt.images),
        pixels=prompt.pixels,
    )


@pytest.mark.parametrize("family", SOURCES)
async def test_the_engine_gets_what_vllms_own_front_end_would_give_it(family, tmp_path):
    from vllm.renderers import renderer_from_config

    from deployments.generate.engines.vllm.config import engine_args, engine_config
    from deployments.generate.engines.vllm.images import ImageInputs

    model = load(SOURCES[family](tmp_path), "vllm", engine_args=RANDOM_WEIGHTS | {"max_model_len": 8192})
    renderer = renderer_from_config(engine_config(engine_args(model.spec, model.spec.tokenizer)))
    job = job_of(model, IMAGES)
    ours, token_ids = await ImageInputs(model, renderer).of(job), job.sequence.prompt_ids
    unexpanded = list(token_ids)
    for image in reversed(job.images):
        unexpanded[image.offset : image.end] = [model.tokenizer.added[load_processor(model).image_token]]
    [modality] = ours["mm_hashes"]
    data = {modality: [{"type": "image", "image": image} for image in IMAGES] if family == "kimi" else IMAGES}
    [theirs] = await renderer.render_cmpl_async([{"prompt_token_ids": unexpanded, "multi_modal_data": data}])
    renderer.shutdown()

    assert token_ids == theirs["prompt_token_ids"]
    places = [[each.extract_embeds_range() for each in side["mm_placeholders"][modality]] for side in (ours, theirs)]
    assert places[0] == places[1]
    for item, expected in zip(ours["mm_kwargs"][modality], theirs["mm_kwargs"][modality], strict=True):
        assert item.keys() == expected.keys()
        for name, element in item.items():
            given, wanted = element.data, expected[name].data
            assert (name, given.shape, given.dtype) == (name, wanted.shape, wanted.dtype)
            assert type(element.field) is type(expected[name].field)
            # Torchvision resizes nearly as Pillow does. A step of the normalized values is 2 / 255.
            steps = (given.float() - wanted.float()).abs() * (127.5 if given.is_floating_point() else 1)
            assert steps.max() <= (3 if "pixel_values" in name else 0)
            assert steps.mean() < 0.1


@pytest.mark.parametrize("size", [(1920, 1080), (31, 17), (2600, 2000), (8000, 100)])
def test_kimis_pixel_values_are_those_of_transformers(size):
    from transformers import Kimi_K25ImageProcessor

    processor, image = load_processor(load(folder_of("kimi"))), picture(size=size)
    ours = processor.model_inputs(*processor.compressed(image, False))
    expected = Kimi_K25ImageProcessor()([image], return_tensors="np")
    assert np.array_equal(ours["image_grid_thw"], expected["image_grid_thw"])
    steps = np.abs(ours["pixel_values"] - expected["pixel_values"]) * 127.5
    assert (steps.max() < 2.1, steps.mean() < 0.1) == (True, True)


async def test_vllm_is_sent_each_image_once_and_caches_prefixes_by_them():
    model = load(SMOL_VLM, "vllm", engine_args=RANDOM_WEIGHTS | {"max_model_len": 8192})
    async with started(model) as engine:
        graph, sent, core = LocalGraph(model, engine=engine), [], engine._llm.engine_core
        add = core.add_request_async

        def recorded(request):
            sent.append([feature.data is not None for feature in request.mm_features])
            return add(request)

        async def cached(*images):
            reply = await graph.chat(messages=[user(*map(image_part, images))], max_tokens=2)
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        core.add_request_async = recorded
        one, other, square = picture(1), picture(2), picture(3, (300, 300))
        counts = [await cached(one), await cached(other), await cached(one, square), await cached(one, square, other)]
        first, second, _ = graph.prompts[-1].images
        block = engine._llm.vllm_config.cache_config.block_size
        assert counts == [0, 0, first.end // block * block, second.end // block * block]
        assert sent == [[True], [True], [False, True], [False, False, False]]

        await core.reset_mm_cache_async()  # The engine's process forgets the images, and its front end does not.
        assert await cached(other, one) > 0
        assert sent[4:] == [[False, False], [True, True]]

        job = job_of(model, [picture(4)])
        await engine.check(job)
        async with engine.run(job) as steps:
            assert [step.finish async for step in steps] == ["length"]
        assert sent[6:] == [[True]]
