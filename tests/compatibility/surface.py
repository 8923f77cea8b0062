"""Describes the public surface as JSON, and finds what a later one has broken."""

import dataclasses
import enum
import importlib
import inspect
import re
import types
import typing

from tests.compatibility.support import aiotune, losses

MODULES = ("aiotune", "aiotune.models", "aiotune.web")

# The classes that the manual has users call. The others are made by aiotune.
CALLED = "CKernel Command CudaKernel DaskRunner Engine Function Objective OpenCLKernel Replay Space"
CALLED += " Timing TVMKernel"
# What the manual describes, beside the fields of dataclasses and the members of enums. Attributes
# that only instances have are checked in the tests, on instances.
MEMBERS = {
    "Best": "load get winner __iter__",
    "CKernel": "tuned header",
    "CudaKernel": "header",
    "Engine": "start best tuned __aenter__ __aexit__",
    "Event": "to_json",
    "Function": "tuned",
    "Model": "__call__ example_inputs profile",
    "OpenCLKernel": "header",
    "Result": "to_dataframe __getitem__ __iter__ __len__ get items keys values",
    "Run": "cancel events result",
    "Space": "size __contains__ __iter__",
    "Strategy": "ask tell",
    "TaskResult": "by_device importance to_dataframe",
    "Template": "name space pack compute schedule",
}
# The parser does not list these flags' choices, but their help does.
NAMED_CHOICES = {
    "--strategy": "xgb ga sa descent random grid all",
    "--sharing": "gain round-robin",
    "--tuner": "xgb ga random gridsearch",
    "--layout": "NCHW NHWC",
}
_KINDS = {
    inspect.Parameter.POSITIONAL_ONLY: "position",
    inspect.Parameter.POSITIONAL_OR_KEYWORD: "position or keyword",
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "any positions",
    inspect.Parameter.VAR_KEYWORD: "any keywords",
}


def python_surface():
    """`names` may only grow. `signatures` are held by the rules of `broken_calls`."""
    names, signatures = {}, {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                names[path] = _member(value)
                signatures[path] = parameters_of(value)
                continue
            members = {member: _find(value, member) for member in MEMBERS.get(name, "").split()}
            members = {member: found for member, found in members.items() if found is not None}
            described = _data_of(value) | {
                member: _member(found) for member, found in members.items()
            }
            names[path] = {"bases": _public_bases(value), "members": described}
            if name in CALLED.split():
                signatures[path] = parameters_of(value.__init__)[1:]
            for member, found in members.items():
                is_ours = getattr(found, "__module__", "").startswith("aiotune")
                if callable(found) and is_ours and (member == "__call__" or member[0] != "_"):
                    signatures[f"{path}.{member}"] = parameters_of(found)[
                        inspect.isfunction(found) :
                    ]
    return {"names": names, "signatures": signatures}


def parameters_of(function):
    found = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD and (options := _unpacked(parameter, function)):
            for name in options.__annotations__:
                required = name in options.__required_keys__
                found.append({"name": name, "kind": "keyword", "required": required})
            continue
        required = parameter.default is parameter.empty and not _KINDS[parameter.kind].startswith(
            "any"
        )
        default = (
            {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
        )
        found.append(
            {
                "name": parameter.name,
                "kind": _KINDS[parameter.kind],
                "required": required,
                **default,
            }
        )
    return found


def broken_calls(old, new):
    """Why a call that fitted the parameters `old` may fail, or mean something else, with `new`."""
    by_place = [parameter for parameter in new if parameter["kind"].startswith("position")]
    by_name = {
        parameter["name"]: parameter for parameter in new if parameter["kind"].endswith("keyword")
    }
    problems, matched = [], []
    for place, was in enumerate(old):
        name, kind = was["name"], was["kind"]
        if kind.startswith("any"):
            now = next((parameter for parameter in new if parameter["kind"] == kind), None)
        elif kind == "keyword":
            now = by_name.get(name)
        else:
            now = by_place[place] if place < len(by_place) else None
            now = now if kind == "position" or now is by_name.get(name) else None
        matched.append(now)
        if now is None:
            problems.append(f"{name} is no longer taken by {kind}")
        elif now["required"] and not was["required"]:
            problems.append(f"{name} is now required")
        elif "default" in was and now.get("default", was["default"]) != was["default"]:
            problems.append(f"the default of {name} was {was['default']}, and is {now['default']}")
    added = [
        parameter["name"] for parameter in new if parameter["required"] and parameter not in matched
    ]
    return problems + [f"{name} is new and required" for name in added]


def cli_surface():
    usage = aiotune("--help")
    commands = re.findall(r"^    (\w+)", usage, re.MULTILINE)
    return {"": _arguments(usage)} | {
        command: _arguments(aiotune(command, "--help")) for command in commands
    }


def http_surface(openapi):
    routes = {}
    for path, operations in openapi["paths"].items():
        if path == "/" or path.startswith("/dashboard"):
            continue
        for method, operation in operations.items():
            given = [
                parameter
                for parameter in operation.get("parameters", [])
                if parameter["in"] != "path"
            ]
            parameters = {
                f"{parameter['in']} {parameter['name'].lower()}": parameter for parameter in given
            }
            body = operation.get("requestBody", {})
            request = _content(body, openapi)
            required = [name for name, parameter in parameters.items() if parameter.get("required")]
            required += ["body"] * body.get("required", False)
            required += [name for name, needed in request.items() if needed]
            routes[f"{method.upper()} {re.sub(r'{.*?}', 'ID', path)}"] = {
                "parameters": {
                    name: parameter["schema"].get("default")
                    for name, parameter in parameters.items()
                },
                "request": _as_set(request),
                "required": sorted(required),
                "responses": {
                    status: _as_set(_content(response, openapi))
                    for status, response in operation["responses"].items()
                },
            }
    return routes


def broken_routes(old, new):
    def offered(routes):
        return {route: {**operation, "required": None} for route, operation in routes.items()}

    problems = losses(offered(old), offered(new))
    for route in old.keys() & new.keys():
        for name in set(new[route]["required"]) - set(old[route]["required"]):
            # A field may be required of an object that no old request could hold.
            parent = name.rpartition(".")[0].removesuffix("[]")
            if not parent or parent in old[route]["request"]:
                problems.append(f"{route} now requires {name}")
    return problems


def _as_set(names):
    """JSON has no sets, and `losses` lets an object gain keys."""
    return dict.fromkeys(sorted(names), True)


def _find(cls, name):
    return getattr(cls, name) if name in dir(cls) else None


def _member(value):
    if not callable(value):
        return "attribute"
    return "async function" if inspect.iscoroutinefunction(value) else "function"


def _data_of(cls):
    if issubclass(cls, enum.Enum):
        return {member.name: member.value for member in cls}
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    properties = [name for name in dir(cls) if isinstance(getattr(cls, name, None), property)]
    # A field may become a property.
    return {name: "attribute" for name in fields + properties * bool(fields) if name[0] != "_"}


def _public_bases(cls):
    package = importlib.import_module("aiotune")
    known = {name: getattr(package, name) for name in package.__all__}
    known |= {"ValueError": ValueError, "Exception": Exception, "str": str}
    bases = {name: base for name, base in known.items() if base in cls.__mro__[1:]}
    return _as_set(bases)


def _unpacked(parameter, function):
    """The TypedDict of a `**options: Unpack[...]`."""
    if parameter.annotation is parameter.empty:
        return None
    # Only this annotation is resolved, as others may name what is imported only for type checkers.
    holder = types.SimpleNamespace(__annotations__={"options": parameter.annotation})
    hint = typing.get_type_hints(holder, inspect.unwrap(function).__globals__)["options"]
    return typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Unpack else None


def _arguments(text):
    """Each flag and each positional argument in a command's help."""
    usage, _, rest = text.partition("\n\n")
    outside_brackets = re.sub(r"\[[^][]*\]", "", re.sub(r"\[[^][]*\]", "", usage)).split()
    positional = rest.partition("positional arguments:")[2].partition("\n\n")[0]
    found, place = {}, 0
    for entry in re.findall(r"^  (\S.*(?:\n {5,}.*)*)", rest, re.MULTILINE):
        head = re.split(r" {2,}|\n", entry)[0]
        flags = re.findall(r"(?:^|, )(-[\w-]+)", head)
        choices = ",".join(re.findall(r"{(.*?)}", head)).split(",")
        words = re.findall(r"[\w-]+", entry)
        for flag in flags:
            choices += [choice for choice in NAMED_CHOICES.get(flag, "").split() if choice in words]
        described = {"choices": _as_set(filter(None, choices))}
        if flags:
            required = any(flag in outside_brackets for flag in flags)
            described |= {"takes a value": head.split()[-1] not in flags, "required": required}
            found |= dict.fromkeys(flags, described)
        elif entry in positional:
            place += 1
            found[f"argument {place}"] = described | {"required": head in outside_brackets}
    return found


def _content(message, openapi):
    schema = message.get("content", {}).get("application/json", {}).get("schema", {})
    return dict(_fields(schema, openapi, ""))


def _fields(schema, openapi, path):
    """Each field's path and whether it is required, with each value of an enumeration."""
    if "$ref" in schema:
        schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for value in schema.get("enum", []):
        yield f"{path}={value}", False
    for option in schema.get("anyOf", []):
        yield from _fields(option, openapi, path)
    if "items" in schema:
        yield from _fields(schema["items"], openapi, f"{path}[]")
    for name, field in schema.get("properties", {}).items():
        inner = f"{path}.{name}".removeprefix(".")
        yield inner, name in schema.get("required", [])
        yield from _fields(field, openapi, inner)
