"""From a request's text to integers, on the host.

The rules that the fast codec shares import no torch: `plan`, `user_keys`, `filter_rules`, `filter_program`,
`prompt_rules` and `packed_text`.
"""
