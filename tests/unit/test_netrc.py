"""Reading logins from a netrc file."""

import pytest

import nightly


@pytest.mark.parametrize(
    "text",
    [
        "machine host login me password right",
        "machine host login me password right # old password wrong\n",
        "\n# password wrong\n\nmachine HOST\n  login me\n  # password wrong\n  password right  \n\n",
        "\ufeffmachine host\r\nlogin me\r\npassword right\r\n",
        "machine host login me password right\nmacdef init\ncd pub\n\n",
        "macdef init\npassword wrong\n\nmachine host login me password right\n",
        "default login all password all\nmachine host login me password right\n",
    ],
)
def test_the_ways_to_write_a_login(text):
    assert nightly._parse_netrc(nightly.decode_text(text.encode())) == {"host": "me:right"}


def test_an_invalid_file_is_not_quoted():
    with pytest.raises(ValueError, match=r"^it is not a valid netrc file$"):
        nightly._parse_netrc("machine host login me password two words\n")
