"""`baton render` prints the prompt for a Chat request. It needs neither Ray nor weights."""

import argparse
import asyncio
import sys

import msgspec
from msgspec.structs import replace

from deployments.generate.stop_tokens import end_token_ids, stop_token_ids
from deployments.preprocess.preprocessor import Preprocessor
from serve_app.api.chat.reader import read_chat
from serve_app.api.common.media import places_of
from serve_app.cli.model_options import named_model
from serve_app.http.body import json_object
from serve_app.pipeline.media import for_model
from serve_app.pipeline.media_urls import MediaFetcher
from serve_app.settings.application import MediaUrls


def render(options: argparse.Namespace) -> None:
    model = named_model(options).model
    body = read_chat(json_object(sys.stdin.buffer.read()))
    preprocessor = Preprocessor(model)
    conversation = asyncio.run(for_model(body.conversation(), model.spec, MediaFetcher(MediaUrls())))
    prompt = preprocessor.prepare(replace(body.request(model.spec.name), inputs=[conversation]))
    result = {
        "family": model.family.name,
        "prompt": preprocessor.render(conversation),
        "token_ids": prompt.sequences[0].prompt_ids,
        "stop_token_ids": sorted(stop_token_ids(end_token_ids(model), prompt.decoding)),
        "starts_in_reasoning": prompt.start == "reasoning",
    } | ({"images": places_of(prompt.images)} if prompt.images else {})
    sys.stdout.buffer.write(msgspec.json.encode(result) + b"\n")
