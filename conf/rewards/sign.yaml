# The reward's sign.
sign: {}
