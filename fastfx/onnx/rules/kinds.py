"""The groups of standard operators that rules treat alike."""

from fastfx.analysis.python_effects import words

#: They change the shape, and leave the elements in their order.
VIEWS = words("Flatten Reshape Squeeze Unsqueeze")
LAYOUTS = VIEWS | {"Transpose"}

#: They broadcast their inputs, and each result is defined to the bit.
EXACT_BROADCASTS = words("""
    Add And BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max
    Min Mod Mul Or Sub Where Xor
""")
EXACT_UNARY = words("Abs BitwiseNot Cast Ceil Floor IsInf IsNaN Neg Not Relu Round Sign")
#: A runtime may compute the ends of a row by other code, so their bits can depend on the layout.
APPROXIMATE = words("""
    Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Pow Reciprocal Selu Sigmoid Sin
    Softplus Sqrt Tanh
""")
EXACT_ELEMENTWISE = EXACT_BROADCASTS | EXACT_UNARY
ELEMENTWISE = EXACT_ELEMENTWISE | APPROXIMATE

REDUCTIONS = words("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
""")
