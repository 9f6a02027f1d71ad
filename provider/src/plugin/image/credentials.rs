//! The login for a registry, from where `podman login` and `docker login` leave it.

use std::{
    env,
    fs::File,
    io::{self, BufReader},
    path::PathBuf,
};

use docker_credential::{CredentialRetrievalError as Error, DockerCredential};
use oci_client::secrets::RegistryAuth;

/// Blocks, since a file may name a helper program to ask.
pub fn find(registry: &str) -> io::Result<RegistryAuth> {
    for path in files() {
        let Ok(file) = File::open(&path) else {
            continue;
        };
        let unusable = |why| io::Error::other(format!("cannot use {}: {why}", path.display()));
        match docker_credential::get_credential_from_reader(BufReader::new(file), registry) {
            Ok(DockerCredential::UsernamePassword(user, password)) => {
                return Ok(RegistryAuth::Basic(user, password));
            }
            Ok(DockerCredential::IdentityToken(_)) => {
                let why =
                    format!("it has an identity token for {registry}; log in with a password");
                return Err(unusable(why));
            }
            // A helper fails for every registry that it has no login for.
            Err(
                Error::NoCredentialConfigured
                | Error::HelperFailure { .. }
                | Error::HelperCommunicationError,
            ) => {}
            Err(error) => return Err(unusable(error.to_string())),
        }
    }
    Ok(RegistryAuth::Anonymous)
}

fn files() -> Vec<PathBuf> {
    let variable = |name| env::var_os(name).map(PathBuf::from);
    if let Some(only) = variable("REGISTRY_AUTH_FILE") {
        return vec![only];
    }
    let (user, home) = (rustix::process::geteuid().as_raw(), env::home_dir());
    let docker = variable("DOCKER_CONFIG").or(home.as_ref().map(|it| it.join(".docker")));
    let files = [
        variable("XDG_RUNTIME_DIR").map(|it| it.join("containers/auth.json")),
        Some(format!("/run/containers/{user}/auth.json").into()),
        home.map(|it| it.join(".config/containers/auth.json")),
        docker.map(|it| it.join("config.json")),
    ];
    files.into_iter().flatten().collect()
}
