"""Keeps generated requests from waiting: the broker would hold them for as long as they ask."""

import schemathesis


@schemathesis.hook
def before_call(_context, case, _kwargs):
    for name in ("timeoutMs", "timeout"):
        if any(parameter.name == name for parameter in case.operation.query):
            case.query = {**(case.query or {}), name: 1}
    if case.path == "/":
        case.body = {**case.body, "ttl": "1"} if isinstance(case.body, dict) else case.body
