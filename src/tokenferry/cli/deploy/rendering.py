"""Filling in the templates."""

import jinja2


def render(template: str, **values: object) -> str:
    """Only XML is escaped. For the rest, every value must have come through `values.py`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenferry.cli.deploy"),
        autoescape=template.endswith(".xml"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(f"{template}.jinja").render(values).rstrip()


def show(template: str, **values: object) -> None:
    print(render(template, **values))
