//! The variables that the CLI passes on from the submitter's shell without being asked. A `*` is any text.

use crate::text;

/// Those that release 1 sent.
const FIRST: &[&str] = &["PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "PYTHONPATH", "LD_LIBRARY_PATH"];
/// These say where this host's programs and libraries are, and which locales it has.
const OF_THE_HOST: &str = "CONDA_SHLVL CONDA_EXE CONDA_PYTHON_EXE CONDA_PREFIX_* CONDA_STACKED_* CONDA_BACKUP_* \
    CONDA_PROMPT_MODIFIER _CE_* MAMBA_EXE MAMBA_ROOT_PREFIX PYTHONHOME PYTHONNOUSERSITE PYTHONUSERBASE PYENV_* \
    MODULEPATH MODULESHOME LOADEDMODULES _LMFILES_ R_HOME R_LIBS* JULIA_PROJECT JULIA_DEPOT_PATH JAVA_HOME CLASSPATH \
    PERL5LIB CUDA_HOME CUDA_PATH CPATH LIBRARY_PATH PKG_CONFIG_PATH LANG LANGUAGE LC_*";
/// These mean the same in a container.
const PORTABLE: &str = "TZ *_NUM_THREADS PYTHONHASHSEED PYTHONUNBUFFERED";

pub fn is_usual(name: &str) -> bool {
    is_of_the_host(name) || is_among(PORTABLE, name)
}

pub fn is_of_the_host(name: &str) -> bool {
    FIRST.contains(&name) || is_among(OF_THE_HOST, name)
}

pub(super) fn is_usual_since_release_1(name: &str) -> bool {
    is_usual(name) && !FIRST.contains(&name)
}

fn is_among(patterns: &str, name: &str) -> bool {
    patterns.split_whitespace().any(|pattern| text::matches(pattern, name))
}
