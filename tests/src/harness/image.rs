//! Container images of the fake plugin, in a directory and in a registry on loopback.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    thread,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{World, binary};

const PROGRAM_LAYER: &str = r#"
    mkdir -p layer/bin; cp "$1" layer/bin/; echo old > layer/removed
    for library in $(ldd "$1" | grep -o '/[^ ]*'); do cp --parents -L $library layer; done
    tar -C layer -cf blob .; rm -r layer"#;
/// In two gzip members, and cut off after its last byte of data, as some tools write a layer.
const VERSION_LAYER: &str = r#"
    mkdir layer; echo "$1" > layer/version; touch layer/.wh.removed
    tar -C layer -cf layer/all .wh.removed version
    { head -c 512 layer/all | gzip; tail -c +513 layer/all | head -c $((513 + ${#1})) | gzip; } > blob
    rm -r layer"#;
const TOKEN: &str = "granted";

/// A directory in the OCI layout.
pub struct Layout {
    pub dir: PathBuf,
    program: Value,
    world: World,
}

impl Layout {
    pub fn new(world: &World) -> Self {
        let dir = world.path("image");
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        world.shell(PROGRAM_LAYER, &[binary("fake-csi-plugin")]);
        let mut layout = Self {
            program: Value::Null,
            world: world.clone(),
            dir,
        };
        layout.program = layout.store("layer.v1.tar");
        layout
    }

    /// Makes `tag` the only image, with this text in `/version`. Returns the digest of its index,
    /// which lists an image for another machine first.
    pub fn build(&self, tag: &str, version: &str) -> String {
        self.world.shell(VERSION_LAYER, &[version]);
        let layers = [self.program.clone(), self.store("layer.v1.tar+gzip")];
        let settings = json!({ "config": {
            "Entrypoint": ["fake-csi-plugin"], "Cmd": ["--help"], "User": "65534",
            "Env": ["PATH=/bin", "FROM_IMAGE=yes"],
        }});
        let config = self.store_json("config.v1+json", &settings);
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        let mut ours = self.store_json("manifest.v1+json", &manifest);
        let mut other = self.store_json("manifest.v1+json", &json!("for another machine"));
        let machine = std::env::consts::ARCH.replace("x86_64", "amd64");
        ours["platform"] =
            json!({ "os": "linux", "architecture": machine.replace("aarch", "arm") });
        other["platform"] = json!({ "os": "linux", "architecture": "mips" });
        let index = json!({ "schemaVersion": 2, "manifests": [other, ours] });
        let mut index = self.store_json("index.v1+json", &index);
        index["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        let top = json!({ "schemaVersion": 2, "manifests": [index] });
        fs::write(self.dir.join("index.json"), top.to_string()).unwrap();
        index["digest"].as_str().unwrap().to_owned()
    }

    /// The file of the layer that every version has.
    pub fn program_layer(&self) -> PathBuf {
        blob(&self.dir, self.program["digest"].as_str().unwrap())
    }

    fn store_json(&self, kind: &str, value: &Value) -> Value {
        self.world.write("blob", value.to_string());
        self.store(kind)
    }

    /// Moves the world's file `blob` into the layout, and describes it.
    fn store(&self, kind: &str) -> Value {
        let sum = self.world.shell(r#"sha256sum "$1" | cut -c-64"#, &["blob"]);
        let (digest, file) = (format!("sha256:{sum}"), self.world.path("blob"));
        let size = file.metadata().unwrap().len();
        fs::rename(file, blob(&self.dir, &digest)).unwrap();
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({ "mediaType": kind, "digest": digest, "size": size })
    }
}

fn blob(layout: &Path, digest: &str) -> PathBuf {
    layout.join("blobs").join(digest.replace(':', "/"))
}

/// Serves a layout's image under any name, to those who have a token. It closes when dropped.
pub struct Registry {
    pub address: SocketAddr,
    /// The paths that it was asked for.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Registry {
    /// `login` is `USER:PASSWORD`.
    pub fn new(layout: &Layout, login: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, requests) = (listener.local_addr().unwrap(), Arc::default());
        let (dir, login) = (layout.dir.clone(), BASE64_STANDARD.encode(login));
        let seen = Arc::<Mutex<Vec<_>>>::downgrade(&requests);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let Some(seen) = seen.upgrade() else { return };
                let path = answer(&stream, &dir, &login);
                seen.lock().unwrap().extend(path);
            }
        });
        Self { address, requests }
    }

    /// What `docker login` would write.
    pub fn credentials(&self, login: &str) -> String {
        let auth = json!({ "auth": BASE64_STANDARD.encode(login) });
        json!({ "auths": { self.address.to_string(): auth } }).to_string()
    }

    pub fn requests_for(&self, part: &str) -> usize {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|it| it.contains(part)).count()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.requests = Arc::default();
        // This wakes its thread.
        let _ = TcpStream::connect(self.address);
    }
}

/// Returns the path that was asked for.
fn answer(mut stream: &TcpStream, layout: &Path, login: &str) -> Option<String> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|it| !it.is_empty()));
    let path = head.first()?.split([' ', '?']).nth(1)?.to_owned();
    let shows = |proof: &str| head.iter().any(|it| it.ends_with(proof));
    let (status, body) = match path.rsplit('/').next()? {
        "token" if shows(login) => (200, json!({ "token": TOKEN }).to_string().into_bytes()),
        _ if !shows(TOKEN) => (401, Vec::new()),
        name => {
            let index: Value =
                serde_json::from_slice(&fs::read(layout.join("index.json")).ok()?).ok()?;
            let tagged = index["manifests"][0]["digest"].as_str()?;
            let digest = if name.contains(':') { name } else { tagged };
            fs::read(blob(layout, digest)).map_or((404, Vec::new()), |it| (200, it))
        }
    };
    let (address, length) = (stream.local_addr().ok()?, body.len());
    let head = format!(
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\
         WWW-Authenticate: Bearer realm=\"http://{address}/token\",service=\"test\"\r\n\r\n"
    );
    let _ = stream.write_all(&[head.into_bytes(), body].concat());
    Some(path)
}
