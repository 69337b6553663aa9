"""`tokenferry deploy`."""

from cyclopts import App, Parameter

from tokenferry.cli.deploy import alerts, site, units

deploy = App(
    name="deploy",
    help="Print files for nginx, systemd, launchd, Task Scheduler and Prometheus.",
    default_parameter=Parameter(negative=()),
)
deploy.command(alerts.alerts)
deploy.command(site.nginx)
deploy.command(units.relay)
deploy.command(units.worker)
