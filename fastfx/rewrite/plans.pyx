"""A rule's pattern in the typed form that the matcher walks, with its operators looked up."""

cimport cython

from operator import getitem

from fastfx.rewrite.language import RuleError
from fastfx.rewrite.patterns import Call, Either, Parameter, Starred, Term, depths, roots, terms_in
from fastfx.rewrite.syntax import spell


@cython.final
cdef class Step:
    """What one argument must be."""

    def __cinit__(self):
        self.place = self.rest = self.others = self.label = -1


@cython.final
cdef class Plan:
    """A rule, for the graphs of one language."""

    def __cinit__(self, rule, str name not None, language):
        self.rule, self.name = rule, name
        self.places = {bound: place for place, bound in enumerate(("", *rule.names))}
        self.steps, self.results, self.routes = {}, [], []
        for result in rule.results:
            earlier = dict(self.steps)
            try:
                self.results.append(self.compile(result, language))
            except RuleError as error:
                raise RuleError(f"in the rule {name}: {error}") from None
            self.routes.append([
                ((<Step>earlier[term]).place, depth)
                for term, found in (depths(result).items() if earlier else ())
                if term in earlier and not isinstance(term, Either)
                for depth in sorted(found)
            ])
        cdef list tops = [self.steps[root] for root in roots(rule.results[0])]
        self.root_keys = {(<Step>top).value for top in tops}
        self.input_keys = union_of_all([keys_among(arguments_of(top)) for top in tops])

    cdef Step compile(self, term, language):
        if isinstance(term, Term) and term in self.steps:
            return self.steps[term]
        cdef Step step = Step()
        if isinstance(term, Parameter):
            step.kind, step.name, step.is_optional = PARAMETER, term.name, term.is_optional
            step.place, step.is_constant = self.places[term.name], term.is_constant
        elif isinstance(term, Call):
            step.kind, step.name, step.place = CALL, spell(term.name), self.place_of(term)
            step.value = getitem if term.name is getitem else language.lookup(term.name)
            self.compile_items(step, term.args, language)
            step.keywords = {key: self.compile(item, language) for key, item in term.kwargs.items()}
            if term.others is not None:
                step.others = self.places[term.others.name]
            if term.label:
                step.label = self.places[term.label]
        elif isinstance(term, Either):
            step.kind = EITHER
            step.parts = [self.compile(option, language) for option in term.options]
        elif next(terms_in(term), None) is not None:
            step.kind = SEQUENCE
            self.compile_items(step, term, language)
        else:
            step.kind, step.value = LITERAL, term
        if isinstance(term, Term):
            self.steps[term] = step
        return step

    cdef int compile_items(self, Step step, items, language) except -1:
        if items and isinstance(items[-1], Starred):
            step.rest = self.places[items[-1].parameter.name]
            items = items[:-1]
        step.parts = [self.compile(item, language) for item in items]
        return 0

    cdef Py_ssize_t place_of(self, key) except -1:
        return self.places.setdefault(key, len(self.places))


cdef list arguments_of(Step call):
    return [*call.parts, *call.keywords.values()]


cdef set keys_among(list steps):
    """Return keys of which some value must have one to match all the steps, or else None."""
    cdef Step step
    cdef set found = set()
    for step in steps:
        if step.kind == CALL:
            found.add(step.value)
        elif step.kind == SEQUENCE:
            found.update(keys_among(step.parts) or ())
        elif step.kind == EITHER:
            found.update(union_of_all([keys_among([option]) for option in step.parts]) or ())
    return found or None


cdef set union_of_all(list options):
    return None if None in options else set().union(*options)
