"""`mlvcd model list`"""

from argparse import Namespace

from mlvcd.cli.output import format_table, print_result
from mlvcd.model.catalog import DEFAULT_MODEL, PUBLISHED_MODELS, list_installed_models, load_model
from mlvcd.units.formatting import format_model_id


def main(arguments: Namespace) -> None:
    models = [
        {
            "name": DEFAULT_MODEL,
            "id": format_model_id(load_model(DEFAULT_MODEL).id),
            "state": "bundled",
            "path": None,
        }
    ]
    for name, model_id, path in list_installed_models():
        state = "replaced" if any(model["name"] == name for model in models) else "installed"
        models.append({"name": name, "id": model_id, "state": state, "path": str(path)})
    for name in PUBLISHED_MODELS:
        if all(model["name"] != name for model in models):
            models.append({"name": name, "id": None, "state": "not fetched", "path": None})
    rows = [(str(m["name"]), f"{m['id'] or '':8}  {m['state']:11}  {m['path'] or ''}") for m in models]
    print_result(arguments.json, {"models": models}, format_table(rows))
