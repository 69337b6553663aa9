"""Azure OpenAI's v1 API in 2026, with its refusal as public logs quote it."""

from tests.support.standins.openai_api import OpenAiApi
from tests.support.wires.steps import Refuse

_MESSAGE = (
    "The API deployment for this resource does not exist. If you created the deployment within the"
    " last 5 minutes, please wait a moment and try again."
)
NO_DEPLOYMENT = Refuse(404, {"error": {"code": "DeploymentNotFound", "message": _MESSAGE}})


class Azure(OpenAiApi):
    """It lists base models, but takes only the names in `deployments`, each for a base model."""

    prefix = "/openai"

    def __init__(self, engine, *, deployments, **traits):
        super().__init__(engine, **traits)
        self.deployments = deployments

    def no_route(self, received):
        return 404, {"error": {"code": "404", "message": "Resource not found"}}

    def base_model(self, name):
        return self.deployments[name]

    def route(self, path, body):
        if path == "/v1/embeddings" and body["model"] not in self.deployments:
            return NO_DEPLOYMENT
        return super().route(path, body)

    def refusal(self, received):
        deployed = received.body["model"] in self.deployments
        return super().refusal(received) if deployed else NO_DEPLOYMENT
