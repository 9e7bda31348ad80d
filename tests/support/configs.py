"""Builds the applications of a Serve config, without starting Ray or fetching the config's models."""

from pkgutil import resolve_name

from ray.serve.schema import ServeDeploySchema

from serve_app.cli.launch import Launch
from tests.support.models import smol_folder


def build(config):
    """The Ingress deployment and then each external model's Generate, with SmolLM2 in place of every model."""
    Launch(config, print)  # It refuses the keys that Serve would silently drop.
    built = []
    for app in ServeDeploySchema.model_validate(config).applications:
        for model in app.args.get("models", [app.args] if "source" in app.args else []):
            model["source"] = str(smol_folder())
        root = resolve_name(app.import_path)(app.args)._bound_deployment
        built.append(root.init_args[0]._bound_deployment if "source" in app.args else root)
    assert [deployment.name.partition("-")[0] for deployment in built] == ["Ingress"] + ["Generate"] * (len(built) - 1)
    return built
