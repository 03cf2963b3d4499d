"""The ``tcp`` transport."""

from ._transport import TcpTransport

__all__ = ["TcpTransport"]
