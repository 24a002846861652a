"""`tuner.jit`: a function of tensors as a function of arrays.

`overloads` sorts a call's arguments into arrays and the rest. For each value of the rest there is a
`traced` function, which keeps the kernels for the arrays' shapes. `pytorch` makes that an operator.
"""
