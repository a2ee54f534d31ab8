"""A/B tests on live traffic. Front ends assign users and buffer exposures; the supervisor stores and analyses them."""
