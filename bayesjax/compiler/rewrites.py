def rewrite_term(term):
    return term.elements, []
