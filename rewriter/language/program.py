"""A term together with what Python callers need to know of it."""

from rewriter.language.lines import Lines
from rewriter.language.terms import Lambda, Section, Term
from rewriter.language.types import FunctionType, StructType


class Program:
    """A function-typed term with a name. `type_signature` is the term's, with the Python containers of its structs.

    A term that is not a function becomes a function of no argument. `parameter_name` is the keyword by which a
    caller may pass a sole parameter. `lines` has those of its operations, if it was traced.
    """

    def __init__(
        self,
        term: Term,
        type_signature: FunctionType | None = None,
        name: str = "computation",
        parameter_name: str | None = None,
    ) -> None:
        self.term = term if isinstance(term.type_signature, FunctionType) else Lambda(None, None, term)
        assert isinstance(self.term.type_signature, FunctionType)
        self.type_signature = type_signature or self.term.type_signature
        function = self.term.function if isinstance(self.term, Section) else self.term
        self.name, self.lines = name, Lines()
        self.parameter_name = parameter_name or (isinstance(function, Lambda) and function.parameter_name) or "arg"
        if not self.type_signature.is_assignable_from(self.term.type_signature):
            raise TypeError(f"a term of type {self.term.type_signature} is not a {self.type_signature}")

    def has_keyword(self, name: str) -> bool:
        """Whether a caller may pass the parameter, or one of its fields, by this name."""
        parameter = self.type_signature.parameter
        return name == self.parameter_name or (isinstance(parameter, StructType) and name in parameter.names)

    def __str__(self) -> str:
        return str(self.term)
