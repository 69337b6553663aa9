"""Calling a Quart route without the steps that do nothing for it.

Quart builds a request that can buffer and parse a body, matches the URL, opens a session, sends six
signals and looks for hooks of five kinds. For a fixed path in an app with one `before_request`
function and no other hook, all of that has the same outcome each time.
"""

from typing import Any

from quart import signals
from quart.ctx import AppContext, RequestContext
from quart.globals import _cv_app, _cv_request
from quart.routing import QuartRule
from quart.wrappers import Request
from quart_trio import QuartTrio
from quart_trio.wrappers import TrioRequest
from werkzeug.datastructures import Headers, ImmutableHeadersMixin

_SIGNALS = (
    signals.request_started,
    signals.request_finished,
    signals.request_tearing_down,
    signals.appcontext_pushed,
    signals.appcontext_popped,
    signals.appcontext_tearing_down,
)


class IndexedHeaders(ImmutableHeadersMixin, Headers):  # type: ignore[misc]
    """Werkzeug's searches a list for each name, and raises and catches an error if it is absent."""

    def __init__(self, raw: list[tuple[bytes, bytes]]) -> None:
        self._list = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in raw]
        self._first = dict(reversed(self._list))

    def get(self, key: str, default: Any = None, type: Any = None) -> Any:  # type: ignore[override]
        if (value := self._first.get(key.lower())) is None:
            return default
        return value if type is None else super().get(key, default, type)


class QuickRequest(TrioRequest):
    """It has no `body` or `form`. Routes read bodies from their exchange."""

    def __init__(self, scope: Any, rule: QuartRule) -> None:
        self.scope, self.url_rule, self.view_args = scope, rule, {}
        self.method, self.scheme, self.path = scope["method"], scope["scheme"], scope["path"]
        self.query_string, self.root_path = scope["query_string"], ""
        self.http_version, self.server = scope["http_version"], scope["server"]
        self.remote_addr = (scope["client"] or ["<local>"])[0]
        self.headers = IndexedHeaders(scope["headers"])


class _QuickContext(RequestContext):
    def __init__(self, app: QuartTrio, request: Request) -> None:
        self.app, self.request_websocket = app, request
        self.url_adapter = self.session = self.flashes = None


class QuickQuart(QuartTrio):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        #: By path, the POST routes that have been called once in Quart's own way.
        self.quick_rules: dict[str, QuartRule] = {}

    def may_be_quick(self, view: object) -> bool:
        """Whether a view returns a `Response`, and needs no session, `url_for` or buffered body."""
        raise NotImplementedError

    async def handle_request(self, request: Request) -> Any:
        if type(request) is QuickRequest:
            return await self._dispatch_quickly(request)
        try:
            return await super().handle_request(request)
        finally:
            if request.method == "POST" and (rule := request.url_rule) and self._is_quick(rule):
                self.quick_rules[rule.rule] = rule

    def _is_quick(self, rule: QuartRule) -> bool:
        kinds = (
            self.before_request_funcs,
            self.after_request_funcs,
            self.teardown_request_funcs,
            self.url_value_preprocessors,
        )
        owners = None, rule.endpoint.rpartition(".")[0]  # the app, and the route's blueprint
        hooks = sum(len(kind.get(owner, ())) for kind in kinds for owner in owners)
        hooks += len(self.teardown_appcontext_funcs) + sum(len(s.receivers) for s in _SIGNALS)
        fixed = not rule.arguments and rule.endpoint.count(".") == 1
        return hooks == 1 and fixed and self.may_be_quick(self.view_functions[rule.endpoint])

    async def _dispatch_quickly(self, request: Request) -> Any:
        before: Any = self.before_request_funcs[None][0]
        view: Any = self.view_functions[request.endpoint or ""]
        tokens = _cv_app.set(AppContext(self)), _cv_request.set(_QuickContext(self, request))
        try:
            return await before() or await view(**request.view_args or {})
        except (Exception, BaseExceptionGroup) as error:
            return await self.handle_user_exception(error)
        finally:
            _cv_app.reset(tokens[0])
            _cv_request.reset(tokens[1])
