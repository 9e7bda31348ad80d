"""A guardrail: a classifier that scales by itself and reads each question, and a function that approves tool calls.

    serve run examples/guardrail.yaml

The classifier is a small one for sentiment, so it refuses what sounds very negative. Name a safety classifier instead.
"""

import asyncio

from ray import serve

from serve_app import Caller, Conversation, Refused, Reply, Request

MAX_CHARACTERS = 50_000


@serve.deployment(autoscaling_config={"min_replicas": 1, "max_replicas": 4}, ray_actor_options={"num_cpus": 0})
class Classifier:
    def __init__(self, model: str, label: str, threshold: float) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(model)
        self._network = AutoModelForSequenceClassification.from_pretrained(model).requires_grad_(False)
        self._label = self._network.config.label2id[label]
        self._threshold = threshold
        self._busy = asyncio.Lock()

    async def __call__(self, request: Request, caller: Caller) -> None:
        for item in request.inputs:
            # The earlier messages were read in their own turns. In a tool loop, the last one is the tool's result.
            text = item.messages[-1].content if isinstance(item, Conversation) else item
            if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
                raise Refused(f"The guardrail reads only text, of up to {MAX_CHARACTERS:,} characters.")
            async with self._busy:
                if await asyncio.to_thread(self._score, text) > self._threshold:
                    raise Refused("The guardrail has refused this request.")

    def _score(self, text: str) -> float:
        """The highest of the text's windows."""
        windows = self._tokenizer(
            text, truncation=True, padding=True, return_overflowing_tokens=True, return_tensors="pt"
        )
        logits = self._network(windows["input_ids"], attention_mask=windows["attention_mask"]).logits
        return float(logits.softmax(-1)[:, self._label].max())


def approve_calls(reply: Reply, caller: Caller, forbidden: list[str]) -> None:
    for call in reply.tool_calls:
        if call.name in forbidden:
            raise Refused(f"The model called {call.name}, which is not allowed here.")
