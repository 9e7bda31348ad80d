"""A run's plan and its steps. Together they are all that another replica needs to continue the run."""

from typing import Any

from msgspec import Struct, field

from deployments.contracts.events import Batch
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from serve_app.store.records import Item
from serve_app.tools.records import ClientTool, LoopPlan, LoopStep

RunStep = Accepted | Batch | LoopStep


class Plan(Struct):
    """What was decided when the request arrived."""

    envelope: dict[str, Any]
    """The response object before anything is generated."""
    prompt: Prompt | None = None
    """The first round's prompt, with the tools that were known by then. None if the run cannot be continued."""
    client_tools: dict[str, ClientTool] = field(default_factory=dict)
    """By the name that the model sees."""
    conversation_input: list[Item] = field(default_factory=list)
    """The input items that join the conversation when the response ends."""
    loop: LoopPlan | None = None
    owner: str = ""
    """The API key for which the reasoning is sealed."""
