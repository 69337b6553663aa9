"""`tokenferry deploy`."""

from cyclopts import App, Parameter

from tokenferry.cli.deploy import site, units

deploy = App(
    name="deploy",
    help="Print nginx and systemd files.",
    default_parameter=Parameter(negative=()),
)
deploy.command(site.nginx)
deploy.command(units.relay)
deploy.command(units.worker)
