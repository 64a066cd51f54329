"""A stand-in for all that the tool talks to: upstream repositories, the nightly index and pip's index."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import quote

from packaging.utils import canonicalize_name

from standins.programs import folder_with
from standins.server import Server, page
from standins.wheels import TAG, pack

TOOL = Path(__file__).resolve().parents[2] / "nightly.py"
# As the installed command does it: an import uses bytecode, which saves a tenth of a second a run.
LAUNCHER = (
    sys.executable,
    "-c",
    f"import sys; sys.path[0] = {str(TOOL.parent)!r}; sys.exit(__import__('nightly').main())",
)
KILLER = (sys.executable, Path(__file__).with_name("killer.py"))
UNUSED = socket.socket()
UNUSED.bind(("127.0.0.1", 0))
SCRIPTS = "Scripts" if os.name == "nt" else "bin"
INSTALLING = ("checkout", "pull", "sync", "bisect", "prep-editable")  # the commands that take --no-dev-tools
TODAY = datetime.now(timezone.utc).date()
PACKAGE = """\
from pathlib import Path
from {name}.version import __version__
from {name}.feature import VALUE

def native():
    return (Path(__file__).parent / "lib" / "lib{name}.so").read_text()

if "unloadable" in native():
    raise ImportError("undefined symbol: at::oops")
"""


def signalled(name, step):
    """Options for `Repo.run` that send that signal before that step."""
    return {"launcher": (*KILLER, name, str(step))}


def day(number):
    """Day 20 is today."""
    return TODAY - timedelta(days=20 - number)


def version(number, variant="cpu", base="2.15.0"):
    return f"{base}.dev{day(number):%Y%m%d}" + (f"+{variant}" if variant else "")


def write(folder, files):
    """Write files below a folder; None deletes one."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            if path.is_file() and not os.access(path, os.W_OK):  # a placed library
                path.chmod(0o755)
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def contents(folder, skip=(".git", "nightly", "__pycache__", ".nightly-undo")):
    """Every file below a folder with its content, to show that nothing changed."""
    found = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in skip:
                continue
            if entry.is_symlink():
                found[entry.name] = os.readlink(entry)
            elif entry.is_dir():
                found |= {f"{entry.name}/{path}": digest for path, digest in contents(entry, skip).items()}
            else:
                with open(entry, "rb") as file:
                    found[entry.name] = hashlib.sha1(file.read()).hexdigest()
    return found


class Repo:
    """A git repository, and the tool run inside it."""

    def __init__(self, world, path):
        self.world, self.path = world, Path(path)

    def __truediv__(self, name):
        return self.path / name

    def git(self, *arguments, check=True, **options):
        command = ["git", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.path, env=self.world.env, capture_output=True, encoding="utf-8", **options
        )
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def commit(self, files, message="A change"):
        write(self.path, files)
        if files:
            self.git("add", "--force", "--", *files)
        self.git("commit", "--quiet", "--allow-empty", "-m", message)
        return self.head

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    @property
    def branch(self):
        return self.git("branch", "--show-current")

    def _command(self, arguments, env=None, launcher=LAUNCHER, cwd=None, **options):
        """The command line, and the options for `Popen`."""
        words = [str(word) for word in arguments]
        if not self.world.dev_tools and words and words[0] in INSTALLING:
            words.insert(1, "--no-dev-tools")
        env = {name: value for name, value in (self.world.env | (env or {})).items() if value is not None}
        return (*launcher, *words), {"cwd": cwd or self.path, "env": env, **options}

    def start(self, *arguments, **options):
        command, options = self._command(arguments, **options)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, encoding="utf-8", **streams | options)

    def _finish(self, *arguments, **options):
        """Run the tool, in a fork where that makes no difference. Return its exit code, output and errors."""
        command, settings = self._command(arguments, **options)
        is_plain = settings.keys() <= {"cwd", "env", "start_new_session"}
        is_ours = command[: len(LAUNCHER)] == LAUNCHER or command[: len(KILLER)] == KILLER
        if is_plain and is_ours and self.world.forks and self.world.forks.suits(settings["env"]):
            return self.world.forks.run(command[1:], **settings)
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=900)
        return process.returncode, out, err

    def run(self, *arguments, code=0, **options):
        """Run the tool, and require that exit code (any, if None)."""
        found, out, err = self._finish(*arguments, **options)
        assert code in (None, found), f"exit {found}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, found, out, err)

    def refuses(self, *arguments, code=1, **options):
        """Require a failure that changes nothing, and return what it said."""
        before = self.state()
        said = self.run(*arguments, code=code, **options).stderr
        assert self.state() == before
        return said

    def state(self):
        refs = self.git("for-each-ref", "refs/heads", "refs/stash")
        return self.head, self.branch, refs, self.git("status", "--porcelain"), contents(self.path)

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def program(self, name, *arguments, venv="venv", env=None, check=True, cwd=None):
        """Run a program of the venv, without activating it, from outside the checkout."""
        command = [self.path / venv / SCRIPTS / name, *arguments]
        env = self.world.env | (env or {})
        done = subprocess.run(command, cwd=cwd or self.world.root, env=env, capture_output=True, encoding="utf-8")
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def python(self, code, **options):
        return self.program("python", "-c", code, **options).stdout.strip()

    def sees(self, name="torch", **options):
        """What an import finds: the Python source's value, and the library's content."""
        # Python would not notice that git has rewritten the source within a second, to the same size.
        for bytecode in self.path.glob(f"{name}/__pycache__/feature.*"):
            bytecode.unlink()
        return tuple(self.python(f"import {name} as p; print(p.VALUE); print(p.native())", **options).split("\n"))

    def installed(self, **options):
        code = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
        return json.loads(self.python(code, **options))

    def install(self, *arguments, venv=None):
        """Install into the venv as its user would, making it if need be."""
        venv = venv or self / "venv"
        if not venv.exists():
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", venv]
        index = ["--index-url", self.world.env["PIP_INDEX_URL"]]
        subprocess.run([*command, *index, *arguments], env=self.world.env, check=True)

    def install_editable(self, name, number):
        """As `pip install -e` leaves a package that has a compiled part."""
        source = self.world.root / f"{name}-source"
        write(source, {f"{name}/__init__.py": "VERSION = 'mine'\n"})
        files = {f"{name}.pth": str(source), f"_{name}.so": "an hour's work"}
        self.install("--no-deps", pack(source, name, number, files))
        origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
        next(self.site.glob(f"{name}-*/direct_url.json")).write_text(json.dumps(origin))

    def remove_git_locks(self):
        """As the user has to, after a kill in the middle of a git command."""
        for pattern in (".git/*.lock", ".git/ref*/**/*.lock", ".git/logs/**/*.lock", ".git/packed-refs.*"):
            for path in self.path.glob(pattern):
                path.unlink()

    def hook_once(self, name, script):
        """Have git run a shell script the next time that it calls that hook."""
        write(self.path, {f".git/hooks/{name}": f'#!/bin/sh\nrm "$0"\n{script}\n'})
        (self / f".git/hooks/{name}").chmod(0o755)

    def lighten(self):
        """Leave only pip's metadata in the venv, for tests that copy and compare it many times."""
        shutil.rmtree(self.site / "pip")
        record = next(self.site.glob("pip-*/RECORD"))
        rows = record.read_text().splitlines(keepends=True)
        record.write_text("".join(row for row in rows if not row.startswith("pip/")))

    @property
    def site(self):
        return next(self.path.glob("venv/[Ll]ib/**/site-packages"))


class Upstream(Repo):
    """A project's home, with a `nightly` branch made as the real one is."""

    def __init__(self, world, slug, files, name="", source="", base="2.15.0"):
        super().__init__(world, world.root / "github" / slug)
        self.name, self.source, self.base = name, source, base
        self.commits = {}  # each day's source commit
        self.path.mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")
        with (self / ".git/config").open("a") as config:
            config.write("[uploadpack]\nallowFilter = true\nallowAnySHA1InWant = true\n")
        self.path.with_name(f"{self.path.name}.git").symlink_to(self.path, target_is_directory=True)
        self.first = self.commit(files, "Start")

    def cut_nightly(self, when):
        """A commit with HEAD's tree that names HEAD, but does not descend from it."""
        last = self.git("rev-parse", "--quiet", "--verify", "refs/heads/nightly", check=False)
        subject = f"{when} nightly release ({self.head})"
        nightly = self.git("commit-tree", *(["-p", last] if last else []), "-m", subject, "HEAD^{tree}")
        self.git("update-ref", "refs/heads/nightly", nightly)
        return nightly

    def publish_on_torch(self, number, **options):
        """As `publish`, for a project that requires that day's torch."""
        return self.publish(number, requires=(f"torch (=={version(number, '')})", "pillow"), **options)

    def publish(
        self, number, changes=None, variants=("cpu",), native=None, generated=(), requires=("dep",), tags=(TAG,)
    ):
        """Commit a day's work and publish its wheels. Returns the last wheel."""
        name, prefix = self.name, f"{self.source}{self.name}/"
        changes = {f"{prefix}feature.py": f"VALUE = 'source {number}'\n"} if changes is None else changes
        self.commits[number] = self.commit(changes, f"Work of day {number}") if changes else self.head
        git_version = self.cut_nightly(day(number))
        tracked = self.git("ls-files", "-z", "--", prefix, "torchgen").split("\0")[:-1]
        sources = {path.removeprefix(self.source): (self / path).read_bytes() for path in tracked if "csrc" not in path}
        for variant in variants:
            full = version(number, variant, self.base)
            files = sources | {
                f"{name}/version.py": f"__version__ = '{full}'\ngit_version: str = '{git_version}'\n",
                f"{name}/lib/lib{name}.so": native or f"{variant or 'cpu'} {number}",
                f"{name}/include/api.h": "// The same every day\n",
                f"{name}/bin/helper": "#!/bin/sh\n",
                **dict(generated),
            }
            scripts = f"[console_scripts]\n{name}run = {name}.cli:main\n[{name}.backends]\ngloo = {name}:native\n"
            for tag in tags:
                wheel = pack(self.world.root / "wheels", name, full, files, requires, tag, scripts)
                self.world.list_nightly(wheel, variant or "cpu")
        return wheel


def package_files(name, source=""):
    return {
        f"{source}{name}/__init__.py": PACKAGE.format(name=name),
        f"{source}{name}/feature.py": "VALUE = 'source 0'\n",
        f"{source}{name}/other.py": "OTHER = 0\n",
        f"{source}{name}/cli.py": "def main():\n    print('launched')\n",
        f"{source}{name}/csrc/op.cpp": "// 0\n",
        "README.md": "Read me\n",
        ".gitignore": f"__pycache__/\n*.so\n{source}{name}/version.py\n",  # it misses headers and programs
    }


class World:
    def __init__(self, root, uv_cache=None, real_index=False):
        """With `real_index`, pip's settings are the user's own, and requirements come from there."""
        self.root, self.dev_tools = Path(root).resolve(), False
        self.forks = None  # a ForkServer, if the tool may run in its forks
        self.index = Server()
        self.cdn, self.pypi = Server(self.index.files), Server()
        self.servers = (self.index, self.cdn, self.pypi)
        self.mirror = f"{self.index.url}/whl/nightly"
        self.cache, self._links = self.root / "cache", {}
        gitconfig = self.root / "home/.gitconfig"  # where the oldest git looks
        github = (self.root / "github").as_uri()
        identity = "[user]\nname = Tester\nemail = tester@example.invalid\n"
        write(gitconfig.parent, {gitconfig.name: f'{identity}[url "{github}/"]\ninsteadOf = https://github.com/\n'})
        foreign = ("NIGHTLY_", "GIT_", "GITHUB_", "NO_COLOR", "PYTHON", "VIRTUAL_ENV", "LD_LIBRARY_PATH")
        foreign += (
            () if real_index else ("PIP_", "UV_", "XDG_", "NETRC", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
        )
        self.env = {name: value for name, value in os.environ.items() if not name.upper().startswith(foreign)}
        self.env |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),  # uv lies there
            "SHELL": "/bin/bash",
            "GIT_CONFIG_GLOBAL": str(gitconfig),
            "GIT_CONFIG_NOSYSTEM": "1",
            "NIGHTLY_CACHE_DIR": str(self.cache),
            "NIGHTLY_MIRROR": self.mirror,
            "UV_CACHE_DIR": str(uv_cache or self.root / "uv"),
        }
        if not real_index:
            home = str(self.root / "home")
            self.env |= {
                "HOME": home,
                "USERPROFILE": home,
                "XDG_CONFIG_DIRS": home,
                "PIP_INDEX_URL": f"{self.pypi.url}/simple",
            }
            self.release("dep", "1.0")

    def close(self):
        for server in self.servers:
            server.close()
        if self.forks:
            self.forks.close()

    def dead_url(self):
        """A port of ours on which nothing listens."""
        return f"http://127.0.0.1:{UNUSED.getsockname()[1]}"

    def list_on(self, server, folder, link):
        links = self._links.setdefault((server, folder), set())
        links.add(link)
        server.files[folder] = page(links)

    def list_nightly(self, wheel, variant):
        """As on the real index: absolute links to another host, `%2B`, and no hash."""
        name, path = wheel.name.split("-")[0].replace("_", "-"), f"/whl/nightly/{variant}/{wheel.name}"
        self.index.files[path] = wheel
        self.list_on(self.index, f"/whl/nightly/{variant}/{name}/", self.cdn.url + quote(path))
        for listed in (variant, name):
            self.list_on(self.index, "/whl/nightly/", f"{listed}/")

    def unlist(self, text):
        """Take links off the nightly index's pages. The files stay."""
        for (server, folder), links in self._links.items():
            if server is self.index:
                links -= {link for link in links if quote(text) in link}
                server.files[folder] = page(links)

    def list_release(self, wheel, folder="/simple"):
        self.pypi.files[f"/files/{wheel.name}"] = wheel
        sha256 = hashlib.sha256(wheel.read_bytes()).hexdigest()
        name = canonicalize_name(wheel.name.split("-")[0])
        self.list_on(self.pypi, f"{folder}/{name}/", f"../../files/{quote(wheel.name)}#sha256={sha256}")
        return wheel

    def release(self, name, number, files=None, requires=(), nightly="", **options):
        """A plain package on pip's index or, with `nightly`, only on that variant's."""
        files = {f"{name.replace('-', '_')}/__init__.py": f"VERSION = '{number}'\n"} if files is None else files
        wheel = pack(self.root / "wheels", name, number, files, requires, **options)
        self.list_nightly(wheel, nightly) if nightly else self.list_release(wheel)
        return wheel

    def project(self, name="torch"):
        slug, source, base = {
            "torch": ("pytorch/pytorch", "", "2.15.0"),
            "torchvision": ("pytorch/vision", "", "0.30.0"),
            "torchaudio": ("pytorch/audio", "src/", "2.15.0"),
        }[name]
        return Upstream(self, slug, package_files(name, source), name, source, base)

    def clone(self, upstream, name="clone", *flags):
        url = f"https://github.com/{upstream.path.parent.name}/{upstream.path.name}.git"
        Repo(self, self.root).git("clone", "--quiet", "--single-branch", *flags, url, name)
        return Repo(self, self.root / name)

    def fake_program(self, name, script):
        """Put a shell script first on PATH."""
        write(self.root / "programs", {name: f"#!/bin/sh\n{script}\n"})
        (self.root / "programs" / name).chmod(0o755)
        self.env["PATH"] = os.pathsep.join([str(self.root / "programs"), self.env["PATH"]])

    def use_git(self, version):
        self.env["PATH"] = os.pathsep.join([str(folder_with("git", version)), self.env["PATH"]])

    def hide_program(self, name):
        """Take it off PATH. What lies beside it stays, through symlinks."""
        folders = self.env["PATH"].split(os.pathsep)
        for number, folder in enumerate(folders):
            if Path(folder, name).exists():
                folders[number] = tempfile.mkdtemp(prefix="path-", dir=self.root)
                for program in Path(folder).iterdir():
                    if program.name != name:
                        Path(folders[number], program.name).symlink_to(program)
        self.env["PATH"] = os.pathsep.join(folders)
