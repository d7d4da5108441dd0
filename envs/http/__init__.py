"""HTTP servers and clients that environments, the proxy and the viewer share."""
