"""An HTTP client whose requests can be cancelled in any phase. No other package imports requests or urllib3."""
