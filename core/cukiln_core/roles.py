"""What a token allows. Each role may do all that the ones before it may."""

from typing import Literal, get_args

Role = Literal["read", "compile", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
