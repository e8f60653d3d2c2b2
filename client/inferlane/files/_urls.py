"""Which URLs FFmpeg may read, and with which options."""

from inferlane_schemas.config.urls import scheme_of, shown

# No list has "file", so neither a redirection nor a playlist can lead to a local file.
_RTSP = {"protocol_whitelist": "tcp,tls,rtp,udp", "rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
# A live playlist starts one segment before the newest, so that playing it need not wait for the next.
_HTTP = {"protocol_whitelist": "http,https,httpproxy,tcp,tls,crypto", "live_start_index": "-2"}
_OPTIONS = {"rtsp": _RTSP, "rtsps": _RTSP, "http": _HTTP, "https": _HTTP}
# By default FFmpeg studies up to 5 s of video before it gives the first packet.
_QUICK_START = {"analyzeduration": "1000000", "fpsprobesize": "0"}


def check_url(url: str) -> None:
    """Raises ValueError, whose message has no secret."""
    if scheme_of(url) not in _OPTIONS:
        schemes = ", ".join(f"{scheme}://" for scheme in _OPTIONS)
        raise ValueError(f"cannot read {shown(url)}; a URL must start with one of {schemes}")


def options_for(url: str) -> dict[str, str]:
    """Raises ValueError."""
    check_url(url)
    scheme = scheme_of(url) or ""
    options = _OPTIONS[scheme] | _QUICK_START | {"tls_verify": "1"}
    if scheme.endswith("s"):
        import ssl

        # The TLS library in PyAV's wheel does not know where this system keeps its authorities.
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
    return options
