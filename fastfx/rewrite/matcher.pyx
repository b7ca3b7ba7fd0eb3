"""Matching a pattern at a node, by backtracking over alternatives and the order of operands."""

from libc.math cimport signbit

from fastfx.ir.arguments cimport check_depth
from fastfx.rewrite.facts cimport IS_CONSTANT, Kind, args_of, kwargs_of, slot_of
from fastfx.rewrite.plans cimport CALL, EITHER, LITERAL, NOWHERE, PARAMETER, Plan, Step

cdef object UNBOUND = object()


cdef class Matcher:
    """Finds each way in which a pattern matches, until `accept` takes one.

    Each method that returns False has left the goals and the bindings as it found them.
    """

    cdef bint search(self, Plan plan, Py_ssize_t root) except -1:
        self.plan, self.miss_score, self.depth = plan, -1, 0
        self.goals, self.calls, self.results = [], [], []
        self.bindings = [UNBOUND] * len(plan.places)
        return self.match_result(root)

    cdef bint accept(self) except -1:
        """Tell whether the whole match that stands now ends the search."""
        return True

    cdef bint miss(self, str text, first=None, second=None, third=None) except -1:
        """Note why the match fails here, if none got further, and return False."""
        cdef Py_ssize_t score = 1024 * len(self.calls) - len(self.goals)
        if score > self.miss_score:
            self.miss_score, self.miss_text, self.miss_details = score, text, (first, second, third)
        return False

    cdef bint solve(self) except -1:
        if not self.goals:
            return self.next_result()
        value = self.goals.pop()
        step = self.goals.pop()
        self.depth += 1
        check_depth(self.depth)
        if self.match(<Step>step, value):
            return True
        self.depth -= 1
        self.goals.append(step)
        self.goals.append(value)
        return False

    cdef bint next_result(self) except -1:
        """Look for the pattern's next result among the users of what is bound already."""
        cdef Py_ssize_t slot
        if len(self.results) == len(self.plan.results):
            return self.accept()
        cdef set tried = set(self.results)
        for place, depth in self.plan.routes[len(self.results)]:
            slot = slot_of(self.facts, self.bindings[place])
            level = [slot] if slot >= 0 else []
            for _ in range(depth):
                level = [user for each in level for user in self.facts.users(each) if user >= 0]
            for slot in level:
                if slot not in tried:
                    tried.add(slot)
                    if self.match_result(slot):
                        return True
        return self.miss("no node matches result {} of the pattern", len(self.results) + 1)

    cdef bint match_result(self, Py_ssize_t slot) except -1:
        step = self.plan.results[len(self.results)]
        self.results.append(slot)
        if self.match(<Step>step, self.facts.nodes[slot]):
            return True
        self.results.pop()
        return False

    cdef bint match(self, Step step, value) except -1:
        if step.kind == PARAMETER:
            return self.bind(step, value)
        if step.kind == CALL:
            return self.match_call(step, value)
        if step.kind == LITERAL:
            if self.equals(value, step.value):
                return self.solve()
            return self.miss("it has {} where the pattern has {}", value, step.value)
        if step.kind == EITHER:
            for option in step.parts:
                if self.match(<Step>option, value):
                    return True
            return False
        cdef Py_ssize_t count = len(step.parts), height = len(self.goals)
        if not isinstance(value, (tuple, list)) or len(value) < count:
            return self.miss("it has {} where the pattern has a list of {}", value, count)
        if step.rest >= 0:
            self.expect(step.rest, list(value[count:]))
        elif len(value) > count:
            return self.miss("it has {} where the pattern has a list of {}", value, count)
        if self.match_all(step.parts, value):
            return True
        del self.goals[height:]
        return False

    cdef bint bind(self, Step step, value) except -1:
        if step.place == NOWHERE:
            return self.solve()
        bound = self.bindings[step.place]
        if bound is not UNBOUND:
            if same(bound, value):
                return self.solve()
            return self.miss("`{}` would be both {} and {}", step.name, bound, value)
        if value is None and not step.is_optional:
            return self.miss("nothing is given for `{0}`; `{0}=None` would allow that", step.name)
        cdef Py_ssize_t slot = slot_of(self.facts, value) if step.is_constant else -1
        if slot >= 0 and not self.facts.marks.at[slot] & IS_CONSTANT:
            return self.miss("{} is not constant", value)
        self.bindings[step.place] = value
        if self.solve():
            return True
        self.bindings[step.place] = UNBOUND
        return False

    cdef bint match_call(self, Step step, node) except -1:
        bound = self.bindings[step.place]
        if bound is not UNBOUND:
            if bound is node:
                return self.solve()
            return self.miss("one {} would be both {} and {}", step.name, bound, node)
        cdef Py_ssize_t slot = slot_of(self.facts, node), height = len(self.goals)
        cdef Kind kind = None if slot < 0 else <Kind>self.facts.kinds[slot]
        if kind is None or step.value not in kind.keys:
            return self.miss("{} is not a call of {}", node, step.name)
        cdef tuple args
        schema = self.facts.schema_of(kind)
        if schema is not None:
            args, kwargs = args_of(self.facts, node), kwargs_of(self.facts, node)
        elif (normalized := self.facts.language.normalize(node)) is not None:
            schema, args, kwargs = normalized
        else:
            return self.miss("the arguments of {} fit no form of {}", node, step.name)
        self.bindings[step.place] = node
        self.calls.append(slot)
        if step.label >= 0:
            self.expect(step.label, node)
        if self.match_arguments(step, node, schema, args, kwargs):
            return True
        del self.goals[height:]
        self.calls.pop()
        self.bindings[step.place] = UNBOUND
        return False

    cdef bint match_arguments(self, Step step, node, schema, tuple args, kwargs) except -1:
        """The caller removes the goals that a failure leaves."""
        cdef Py_ssize_t index, count = len(step.parts)
        cdef tuple inputs = schema.inputs
        cdef bint is_plain = len(args) == count and not kwargs and not schema.attributes
        if step.others > NOWHERE or step.others < 0 and not is_plain:
            if not self.match_others(step, node, schema, args, kwargs):
                return False
        if step.rest >= 0:
            self.expect(step.rest, list(args[count:]))
        for key, keyword in step.keywords.items():
            index = inputs.index(key) if key in inputs else len(args)
            self.goals.append(keyword)
            self.goals.append(argument(schema, args, kwargs, index, key, <Step>keyword))
        values = args
        if len(args) < count or schema.repeats:
            values = [
                argument(schema, args, kwargs, index, name_at(inputs, index), step.parts[index])
                for index in range(count)
            ]
        if self.match_all(step.parts, values):
            return True
        if count < 2 or not schema.commutes or values[0] is values[1]:
            return False
        if not is_plain and not passes_only_two(schema, args, kwargs):
            return False
        return self.match_all(step.parts, [values[1], values[0], *values[2:]])

    cdef bint match_others(self, Step step, node, schema, tuple args, kwargs) except -1:
        """Bind the arguments that the pattern does not mention, or see that they are defaults."""
        cdef Py_ssize_t index, count = len(step.parts)
        cdef tuple inputs = schema.inputs
        cdef dict others = {**schema.attributes, **kwargs}
        for index in range(count, len(args) if step.rest < 0 else 0):
            if index < len(inputs):
                others[inputs[index]] = args[index]
            elif args[index] is not None:
                return self.miss("{} has more inputs than the pattern", node)
        for key in (*inputs[:count], *step.keywords):
            others.pop(key, None)
        if step.others >= 0:
            self.expect(step.others, others)
            return True
        for key, value in others.items():
            if not same(repeated(schema, key, value), schema.defaults.get(key)):
                return self.miss("{} has {}={}, which the pattern leaves out", node, key, value)
        return True

    cdef bint match_all(self, list steps, values) except -1:
        cdef Py_ssize_t index, height = len(self.goals)
        for index in reversed(range(len(steps))):
            self.goals.append(steps[index])
            self.goals.append(values[index])
        if self.solve():
            return True
        del self.goals[height:]
        return False

    cdef int expect(self, Py_ssize_t place, value) except -1:
        """Add the goal of binding a name to a value."""
        if place == NOWHERE:
            return 0
        cdef Step step = Step()
        step.kind, step.place, step.name = PARAMETER, place, self.plan.rule.names[place - 1]
        self.goals.append(step)
        self.goals.append(value)
        return 0

    cdef bint equals(self, value, literal) except -1:
        cdef Py_ssize_t slot = slot_of(self.facts, value)
        if slot < 0:
            return same(value, literal)
        if literal is None or not self.facts.marks.at[slot] & IS_CONSTANT:
            return False
        return self.facts.language.equals(value, literal)


cdef inline object name_at(tuple inputs, Py_ssize_t index):
    return inputs[index] if index < len(inputs) else None


cdef object argument(schema, tuple args, kwargs, Py_ssize_t index, name, Step wanted):
    """Return an argument however it is passed, in the form that the pattern has for it."""
    if index < len(args):
        value = args[index]
    elif name in kwargs:
        value = kwargs[name]
    else:
        value = schema.attributes.get(name, schema.defaults.get(name))
    value = repeated(schema, name, value)
    if wanted.kind == LITERAL and same(value, repeated(schema, name, wanted.value)):
        return wanted.value
    return value


cdef inline object repeated(schema, name, value):
    if type(value) is int and name in schema.repeats:
        return [value] * schema.repeats[name]
    return value


cdef bint passes_only_two(schema, tuple args, kwargs) except -1:
    """Whether all arguments after the first two have their defaults, as `alpha` may."""
    cdef tuple inputs = schema.inputs
    if len(args) > max(len(inputs), 2):
        return False
    cdef dict given = {**dict(zip(inputs, args)), **kwargs}
    others = given.keys() - inputs[:2]
    return all([same(given[key], schema.defaults.get(key)) for key in others])


cdef bint same(first, second) except -1:
    """Compare literals: 1 is 1.0 and a list is a tuple, but 0.0 is not -0.0."""
    if first is second:
        return True
    if isinstance(first, (int, float)):
        if not isinstance(second, (int, float)) or first != second:
            return False
        return first != 0 or signbit(<double>first) == signbit(<double>second)
    if isinstance(first, (tuple, list)):
        if not isinstance(second, (tuple, list)) or len(first) != len(second):
            return False
        return all([same(one, other) for one, other in zip(first, second)])
    if isinstance(first, dict):
        if not isinstance(second, dict) or first.keys() != second.keys():
            return False
        return all([same(first[key], second[key]) for key in first])
    return type(first) is type(second) and (first == second) is True
