"""Filling in the templates."""

import jinja2


def show(template: str, **values: object) -> None:
    """Every value must have come through `values.py`: nothing is escaped here."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tokenferry.cli.deploy"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    print(templates.get_template(f"{template}.jinja").render(values).rstrip())
