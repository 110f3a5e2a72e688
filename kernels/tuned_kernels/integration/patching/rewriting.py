"""Rewriting a `forward`, so that a norm runs together with the steps beside it.

    out = self.bn(x)                out = steps.deferred(self.bn, x)
    out += shortcut                 out = steps.added(out, shortcut, True)
    return self.relu(out)           return steps.activated(self.relu, out)

The steps are those of `pending.py`. This follows which names may hold a pending value, through
assignments and branches, and settles them before any statement that could observe the delay. All
other code stays as it was written, so a `forward` need not be traceable.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from tuned_kernels.integration.patching.linears import LINEAR
from tuned_kernels.integration.patching.pending import BATCH_NORM, GROUP_NORM, IDENTITY

STEPS = "_tuned_kernels_steps"
# With those that are imported, the kinds of thing that a `forward` may call.
ACTIVATION, ROW_NORM, MODULE = "activation", "row_norm", "module"
_SUM = "sum"
# They bind or read names in ways that are not followed.
_UNFOLLOWED = ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Delete, ast.Yield, ast.YieldFrom
_INTROSPECTION = {"locals", "vars", "eval", "exec"}
_INERT = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp),
    *(ast.expr_context, ast.cmpop, ast.boolop, ast.Not),
)
Tail = tuple[str, bool]  # A kind of norm, and whether it has a residual.


class Role(NamedTuple):
    """What a callee is. A `child` is an attribute of the module, and may end in pending `tails`."""

    kind: str
    child: str | None = None
    tails: frozenset[Tail] = frozenset()
    activation: str | None = None
    follows: frozenset[str] = frozenset()  # The kinds of step that an activation may join.


class Fusion(NamedTuple):
    """A step that takes in one of the `tails`, or else a sum. `role` is None for an addition."""

    role: Role | None
    tails: frozenset[Tail]


class Rewritten(NamedTuple):
    """`norms` are the kinds that it calls itself, and `tails` those that it may return pending."""

    body: list[ast.stmt]
    norms: list[str]
    fusions: list[Fusion]
    tails: frozenset[Tail]


class Rules(NamedTuple):
    """`captured` names are those that inner functions see, and so are never pending."""

    role_of: Callable[[ast.expr], Role | None]
    captured: Collection[str]
    buffers: Collection[str]  # Attributes that a pending norm may have yet to update.
    adds_residuals: bool
    may_return: bool
    may_reorder: bool  # Whether a norm may run after another child's call.


class _Origin(NamedTuple):
    node: ast.AST
    kind: str
    child: str | None = None
    has_residual: bool = False


def rewritten(definition: ast.FunctionDef, rules: Rules) -> Rewritten | None:
    for node in ast.walk(definition):
        if isinstance(node, _UNFOLLOWED) or getattr(node, "id", None) in _INTROSPECTION:
            return None
    # The first pass puts everything off, to learn what is worth it.
    first = _Rewriter(definition, rules, None)
    first.result()
    return _Rewriter(definition, rules, first.used).result()


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _step(name: str, *args: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(_name(STEPS), name, ast.Load()), [*args], [*keywords])


def _is_path(node: ast.expr) -> bool:
    return _is_path(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


class _Rewriter:
    """Only the expressions that are `wanted` are put off, or all if that is None."""

    def __init__(
        self, definition: ast.FunctionDef, rules: Rules, wanted: set[ast.AST] | None
    ) -> None:
        self._definition, self._rules, self._wanted = definition, rules, wanted
        self.used: set[ast.AST] = set()
        self._found = Rewritten([], [], [], frozenset())
        self._out: list[ast.stmt] = []
        self._pending: dict[str, frozenset[_Origin]] = {}
        self._bound = {x.arg for x in ast.walk(definition.args) if isinstance(x, ast.arg)}
        self._temporaries: list[str] = []
        self._statement: ast.stmt = definition

    def result(self) -> Rewritten:
        for statement in self._definition.body:
            self._rewrite(statement)
        self._settle()
        return self._found._replace(body=self._out)

    def _rewrite(self, statement: ast.stmt) -> None:
        self._statement = statement
        match statement:
            case ast.Assign(value=ast.IfExp() as choice) | ast.Return(ast.IfExp() as choice):
                first, second = copy.copy(statement), copy.copy(statement)
                first.value, second.value = choice.body, choice.orelse
                self._branch(ast.copy_location(ast.If(choice.test, [first], [second]), statement))
            case ast.Assign([ast.Name(target)], value):
                self._assign(target, value)
            case ast.AugAssign(ast.Name(target), ast.Add(), value):
                self._add(target, _name(target), self._operand(value), statement)
            case ast.Assign(targets, value) if self._is_relevant(value):
                operand = self._operand(value)
                self._settle()
                self._emit(ast.Assign(targets, operand))
            case ast.Return(ast.expr() as value):
                self._return(self._operand(value))
            case ast.If():
                self._branch(statement)
            case _:
                self._settle()
                self._out.append(statement)
        self._release(0)

    def _branch(self, statement: ast.If) -> None:
        if not self._is_inert(statement.test):
            self._settle()
        outer, pending, bound, ends = self._out, self._pending, self._bound, []
        for body in (statement.body, statement.orelse):
            self._out, self._pending, self._bound = [], dict(pending), set(bound)
            for each in body:
                self._rewrite(each)
            ends.append((self._out, self._pending, self._bound))
        # After the branches meet, a pending name must exist, and be of one sort, on both paths.
        bound, merged = ends[0][2] & ends[1][2], dict[str, frozenset[_Origin]]()
        for _, pending, _ in ends:
            merged |= {name: merged.get(name, each) | each for name, each in pending.items()}
        sorts = {name: {x.kind == _SUM for x in each} for name, each in merged.items()}
        merged = {name: x for name, x in merged.items() if name in bound and len(sorts[name]) == 1}
        self._statement = statement
        for out, pending, _ in ends:
            self._out, self._pending = out, pending
            self._settle(merged)
        self._out, self._pending, self._bound = outer, merged, bound
        self._emit(ast.If(statement.test, ends[0][0], ends[1][0]))

    def _return(self, value: ast.expr) -> None:
        name = getattr(value, "id", "")
        if self._rules.may_return and self._is_a_norm(name) and LINEAR not in self._kinds(name):
            self._found = self._found._replace(tails=self._found.tails | self._use(name))
            del self._pending[name]
        self._settle()
        self._emit(ast.Return(value))
        self._temporaries.clear()

    def _assign(self, target: str, value: ast.expr) -> None:
        mark = len(self._temporaries)
        match value:
            case ast.Name(name) if self._is_a_sum(name) and target not in self._rules.captured:
                self._bind(target, value, self._pending[name])
            case _ if self._is_inert(value):
                self._bind(target, value)
            case ast.BinOp(left, ast.Add(), right):
                self._add(target, self._operand(left), self._operand(right), value)
            case ast.Call() if _is_path(value.func):
                self._call(target, value)
            case _:
                self._settle()
                self._bind(target, value)
        self._release(mark)

    def _call(self, target: str, node: ast.Call) -> None:
        role, call = self._rules.role_of(node.func), copy.copy(node)
        if role and role.kind in (BATCH_NORM, GROUP_NORM):
            self._settle()
            self._found.norms.append(role.kind)
            step = _step("normed", node.func, *node.args, keywords=node.keywords)
            if self._defers(target, node):
                return self._bind(target, step, {_Origin(node, role.kind)})
            return self._bind(target, _step("settled", step))
        if self._is_relevant(node) and not any(isinstance(x, ast.Starred) for x in node.args):
            call.args = list(map(self._operand, node.args))
            call.keywords = [ast.keyword(x.arg, self._operand(x.value)) for x in node.keywords]
        options = [(x.arg, type(x.value)) for x in call.keywords]
        is_plain = not options or (
            role and role.activation and options == [("inplace", ast.Constant)]
        )
        if role and is_plain and len(call.args) == 1 and isinstance(call.args[0], ast.Name):
            return self._apply(target, call, role, call.args[0].id, node)
        self._settle()
        return self._bind(target, call)

    def _apply(self, target: str, call: ast.Call, role: Role, name: str, node: ast.AST) -> None:
        """A call whose one argument is `name`."""
        operands = call.func, _name(name)
        if role.kind == ROW_NORM and self._is_a_sum(name):
            self._settle([n for n, x in self._pending.items() if x == self._pending[name]])
            self._found.fusions.append(Fusion(role, self._use(name)))
            self._bind(target, _step("norm_of", *operands))
            self._settle()
        elif self._may_take(name, target) and self._kinds(name) <= role.follows:
            self._settle([name])
            self._found.fusions.append(Fusion(role, self._use(name)))
            self._take(name)
            self._bind(target, _step("activated", *operands, keywords=call.keywords))
        elif role.kind == IDENTITY and self._may_take(name, target):
            self._settle([name])
            self._bind(target, _step("passed", *operands), self._take(name))
        elif role.kind == LINEAR and self._defers(target, node):
            self._settle()
            origin = _Origin(node, LINEAR, has_residual=True)  # So that none is added.
            self._bind(target, _step("projected", *operands), {origin})
        else:
            waiting = [x for x in self._pending if x not in (name, target) and self._waits(x, role)]
            self._settle(waiting)
            for each in waiting:
                self._emit_assignment(each, _step("apart", _name(each), _name(name)))
            if role.tails and self._defers(target, node):
                origins = {_Origin(node, kind, role.child, added) for kind, added in role.tails}
                self._bind(target, _step("deferred", *operands), origins)
            else:
                self._bind(target, call)

    def _add(self, target: str, left: Any, right: Any, node: ast.AST) -> None:
        is_in_place = isinstance(node, ast.AugAssign)
        names = [getattr(each, "id", "") for each in (left, right)]
        takers = [x for x in names[: 1 if is_in_place else 2] if self._may_take(x, target)]
        takers = [x for x in takers if not all(o.has_residual for o in self._pending[x])]
        if takers and all(names) and self._rules.adds_residuals:
            self._settle(takers[:1])
            tails = frozenset((kind, True) for kind, _ in self._use(takers[0]))
            self._found.fusions.append(Fusion(None, tails))
            origins = {x._replace(has_residual=True) for x in self._take(takers[0])}
            self._bind(target, _step("added", left, right, ast.Constant(is_in_place)), origins)
            return
        self._settle()
        if is_in_place:
            self._emit(ast.AugAssign(ast.Name(target, ast.Store()), ast.Add(), right))
        elif self._defers(target, node):
            self._bind(target, _step("summed", left, right), {_Origin(node, _SUM)})
        else:
            self._bind(target, ast.BinOp(left, ast.Add(), right))

    def _operand(self, value: ast.expr) -> ast.expr:
        """A name or a constant. Anything else is computed now, into a temporary."""
        if isinstance(value, ast.Name | ast.Constant):
            return value
        self._temporaries.append(name := f"{STEPS}_{len(self._temporaries)}")
        self._assign(name, value)
        return _name(name)

    def _release(self, kept: int) -> None:
        """A temporary would keep its tensor's memory until the function returns."""
        while len(self._temporaries) > kept:
            self._pending.pop(name := self._temporaries.pop(), None)
            self._emit(ast.Delete([ast.Name(name, ast.Del())]))

    def _bind(self, target: str, value: ast.expr, origins: Iterable[_Origin] = ()) -> None:
        if self._is_a_norm(target):  # Even if no one reads it, it has statistics to update.
            self._settle(self._pending.keys() - {target})
        self._emit_assignment(target, value)
        self._bound.add(target)
        self._pending.pop(target, None)
        if origins:
            self._pending[target] = frozenset(origins)

    def _settle(self, but: Collection[str] = ()) -> None:
        for name in [each for each in self._pending if each not in but]:
            self._emit_assignment(name, _step("settled", _name(name)))
            del self._pending[name]

    def _emit_assignment(self, target: str, value: ast.expr) -> None:
        self._emit(ast.Assign([ast.Name(target, ast.Store())], value))

    def _emit(self, statement: ast.stmt) -> None:
        self._out.append(ast.copy_location(statement, self._statement))

    def _use(self, name: str) -> frozenset[Tail]:
        self.used.update(each.node for each in self._pending[name])
        return frozenset((each.kind, each.has_residual) for each in self._pending[name])

    def _take(self, name: str) -> frozenset[_Origin]:
        """The name is left with a spent norm, which must not run again where branches meet."""
        if not isinstance(self._statement, ast.Return):
            self._bound.discard(name)
        return self._pending.pop(name)

    def _defers(self, target: str, node: ast.AST) -> bool:
        return target not in self._rules.captured and (self._wanted is None or node in self._wanted)

    def _kinds(self, name: str) -> set[str]:
        return {each.kind for each in self._pending[name]}

    def _is_a_sum(self, name: str) -> bool:
        return any(each.kind == _SUM for each in self._pending.get(name, ()))

    def _is_a_norm(self, name: str) -> bool:
        return name in self._pending and not self._is_a_sum(name)

    def _waits(self, name: str, role: Role) -> bool:
        """Whether a norm may stay pending while another child is called, as a shortcut is."""
        is_another = all(each.child not in (None, role.child) for each in self._pending[name])
        return self._rules.may_reorder and role.child is not None and is_another

    def _may_take(self, name: str, target: str) -> bool:
        """Whether it is a pending norm that nothing else will read."""
        if not self._is_a_norm(name) or target in self._rules.captured:
            return False
        statement = self._statement
        targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
        ends_here = isinstance(statement, ast.Return) or name in [
            getattr(x, "id", "") for x in targets
        ]
        start, mentions = (statement.lineno, statement.col_offset), 0
        for node in ast.walk(statement if ends_here else self._definition):
            read: Any = node.target if isinstance(node, ast.AugAssign) else node
            is_read = read is not node or isinstance(getattr(node, "ctx", None), ast.Load)
            if is_read and getattr(read, "id", "") == name:
                mentions += (read.lineno, read.col_offset) >= start
        return mentions <= 1

    def _is_inert(self, value: ast.expr) -> bool:
        """Whether it only reads attributes and names that are not pending, and compares them."""
        return all(
            isinstance(x, _INERT)
            and getattr(x, "id", "") not in self._pending
            and getattr(x, "attr", "") not in self._rules.buffers
            for x in ast.walk(value)
        )

    def _is_relevant(self, value: ast.expr) -> bool:
        roles = (self._rules.role_of(x.func) for x in ast.walk(value) if isinstance(x, ast.Call))
        return any(role and (role.kind != MODULE or role.tails) for role in roles)
