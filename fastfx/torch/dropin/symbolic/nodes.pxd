from fastfx.torch.dropin.symbolic.terms cimport Term

cdef bint is_stock_node(node) noexcept
cdef object plain_env(node)
cdef Term current_term(node, env)
cdef object make_node(Term term, env, pytype, hint, constant, summation)
cdef object make_constant(env, value)
cdef object wrap(node)
