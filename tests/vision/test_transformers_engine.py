"""What the Transformers engine says about pictures, against Transformers' own `generate`."""

import asyncio
from io import BytesIO

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, Qwen2VLImageProcessorPil

from tests.support.local import LocalGraph
from tests.support.models import SMOL_VLM, load, variant
from tests.support.vision import folder_of, image_part, photograph, picture, small_qwen_folder, user
from tests.support.vllm import started

GREEDY = {"temperature": 0, "max_tokens": 10, "return_token_ids": True}


def generated(network, inputs):
    return network.generate(**inputs, do_sample=False, max_new_tokens=10)[0, inputs["input_ids"].shape[1] :].tolist()


async def test_smolvlm_says_what_generate_says_and_tells_two_pictures_apart():
    size, question = {"size": {"longest_edge": 1024}}, "Describe the picture."
    wide = Image.open(BytesIO(photograph())).crop((0, 60, 512, 300))
    processor = AutoProcessor.from_pretrained(SMOL_VLM, **size)
    text = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    network = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    expected = generated(network, processor(text=text, images=[wide], return_tensors="pt"))
    model = load(SMOL_VLM, "transformers", engine_args={"mm_processor_kwargs": size})
    async with started(model) as engine:
        graph = LocalGraph(model, engine=engine)
        first, other, again = [
            await graph.chat(messages=[user(image_part(image), question)], **GREEDY)
            for image in (wide, picture(size=wide.size), wide)
        ]
    assert first["choices"][0]["token_ids"] == again["choices"][0]["token_ids"] == expected
    assert other["choices"][0]["token_ids"] != expected
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in (other, again)]
    assert cached == [graph.prompts[0].images[0].offset, first["usage"]["prompt_tokens"] - 1]


async def test_qwen_on_random_weights_says_what_generate_says(tmp_path):
    torch.manual_seed(0)
    network = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(small_qwen_folder())).eval()
    network.save_pretrained(folder := variant(tmp_path, small_qwen_folder(), config=None))
    model, images = load(folder, "transformers"), [picture(1), picture(2, (256, 640))]
    async with started(model) as engine:
        graph = LocalGraph(model, engine=engine)
        turns = [user("Compare", image_part(images[0]), "with", image_part(images[1])), user("Hello.")]
        replies = await asyncio.gather(*(graph.chat(messages=[turn], **GREEDY) for turn in turns))
    seen, plain = (torch.tensor([reply["prompt_token_ids"]]) for reply in replies)
    assert replies[1]["choices"][0]["token_ids"] == generated(network, {"input_ids": plain})
    inputs = dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
    inputs |= {"input_ids": seen, "mm_token_type_ids": (seen == network.config.image_token_id).int()}
    assert replies[0]["choices"][0]["token_ids"] == generated(network, inputs)


def test_it_reads_only_text_with_a_tower_that_it_does_not_run():
    assert load(folder_of("gemma4"), "transformers").spec.vision is None
