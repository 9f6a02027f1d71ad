//! Create and Remove, and finding a volume in the ledger.

use super::{
    Call, Failure, Result,
    caller::{Caller, MAKER},
    if_found, options,
};
use crate::{
    engine::{DiskView, is_lost},
    model::{
        Asset, AssetName, AssetState, CreateDisk, Form, Map, MemberName, Paging, Publication,
        Reason, Request, refuse,
    },
};

/// A framework's disks and drafts are hidden, and so are those that only another member can reach.
pub fn is_visible(disk: &Asset, me: &MemberName) -> bool {
    disk.framework().is_none()
        && !disk.is_draft()
        && disk.trash.is_none()
        && disk.site.member.as_ref().is_none_or(|home| home == me)
}

pub fn no_such_volume(name: &AssetName) -> Failure {
    let sentence =
        format!("no such volume: {name}; `volume ls` shows those that this engine can use");
    Reason::NotFound.because(sentence).into()
}

impl Call<'_> {
    pub(super) async fn get(&self, name: &AssetName) -> Result<DiskView> {
        self.find(name).await?.ok_or_else(|| no_such_volume(name))
    }

    /// The disk of this name, if it is visible here.
    async fn find(&self, name: &AssetName) -> Result<Option<DiskView>> {
        let found = self.lookup(name).await?;
        Ok(found.filter(|view| is_visible(&view.disk, &self.engine.member())))
    }

    /// The disk of this name that only the inventory still has.
    pub(super) async fn lost(&self, name: &AssetName) -> Option<Asset> {
        self.engine.has_lost_records().then_some(())?;
        self.front.last_known.lost(name).await
    }

    /// As [`Self::get`], but a disk that is lost is reported as lost, not as absent.
    async fn get_unless_lost(&self, name: &AssetName) -> Result<DiskView> {
        if let Some(view) = self.find(name).await? {
            return Ok(view);
        }
        match self.lost(name).await {
            Some(lost) => refuse!(Reason::WrongState, "{}", is_lost(&lost.at)),
            None => Err(no_such_volume(name)),
        }
    }

    /// The disk of this name, visible or not.
    async fn lookup(&self, name: &AssetName) -> Result<Option<DiskView>> {
        if_found(self.engine.disk(name.clone()).await)
    }

    pub(super) async fn list<T>(
        &self,
        mut show: impl FnMut(&DiskView) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (mut shown, mut paging) = (Vec::new(), Paging::default());
        loop {
            let me = self.engine.member();
            let visible = move |disk: &Asset| is_visible(disk, &me);
            let page = self.engine.disks(paging.clone(), visible).await?;
            shown.extend(page.items.iter().filter_map(&mut show));
            paging.after = page.next;
            if paging.after.is_none() {
                return Ok(shown);
            }
        }
    }

    pub(super) fn here<'a>(&self, view: &'a DiskView) -> Option<&'a Publication> {
        let me = self.engine.member();
        view.publications.iter().find(|it| it.member == me)
    }

    pub(super) async fn create(&self, by: Caller, name: AssetName, options: Map) -> Result<()> {
        self.wait_for_destroy(&name).await?;
        // With no options, the caller wants the volume of that name, however it was made.
        if options.is_empty() && if_found(self.usable(&name).await)?.is_some() {
            return Ok(());
        }
        let config = self.engine.config();
        let request = options::request(name, &options, &self.config, &config.catalog)?;
        self.check_mountable(&request).await?;
        let mut annotated = request.clone();
        annotated
            .annotations
            .insert(MAKER.into(), by.maker_name(&config));
        let equivalents = [options::in_decimal(&request, &options), request.clone()];
        let created = self.run(Request::CreateDisk(annotated)).await;
        if created.is_ok() {
            self.front.last_known.note(&request.name);
        }
        match created {
            Err(failure)
                if failure.is(Reason::NameTaken)
                    && self.was_made_by(&request.name, &equivalents).await? =>
            {
                self.usable(&request.name).await.map(drop)
            }
            created => created,
        }
    }

    /// If the destroy fails, so does this, or the old data would pass for a new volume.
    async fn wait_for_destroy(&self, name: &AssetName) -> Result<()> {
        let disk = self.find(name).await?.map(|view| view.disk);
        let Some(disk) = disk.filter(|disk| disk.state == AssetState::Destroying) else {
            return Ok(());
        };
        if let Some(destroy) = self.engine.pending_destroy(disk.at.id).await? {
            self.join(destroy).await?;
        }
        match self.lookup(name).await? {
            Some(view) if view.disk.at == disk.at => refuse!(
                Reason::WrongState,
                "the earlier {} has not been destroyed; see `diskward disk show {name}`",
                disk.at
            ),
            Some(_) | None => Ok(()),
        }
    }

    /// Whether the disk came from one of these very requests, whoever sent it.
    async fn was_made_by(&self, name: &AssetName, requests: &[CreateDisk]) -> Result<bool> {
        let Some(view) = self.find(name).await? else {
            return Ok(false);
        };
        let original = self.engine.operation(view.disk.created_by).await?;
        let Some(Request::CreateDisk(mut original)) = original.operation.request.clone() else {
            return Ok(false);
        };
        original.annotations.remove(MAKER);
        Ok(requests.contains(&original))
    }

    /// Refuses now what every Mount would have to.
    async fn check_mountable(&self, request: &CreateDisk) -> Result<()> {
        let profiles = &self.engine.config().catalog.profiles;
        let access = match (&request.choice.profile, request.source.clone()) {
            (Some(name), _) => profiles.get(name).map(|it| it.access.clone()),
            (None, Some((kind, name))) => {
                Some(self.engine.asset_named(kind, name).await?.spec.access)
            }
            (None, None) => None,
        };
        let (name, access) = (&request.name, access.unwrap_or_default());
        if access.form == Form::Block {
            refuse!(
                Reason::InvalidArgument,
                "{name} would be a block device, which a container engine cannot mount; choose a profile or a source with a file system"
            );
        }
        if access.mode.is_read_only() && !request.annotations.is_empty() {
            refuse!(
                Reason::InvalidArgument,
                "{name} would be {}, so its root cannot be changed; leave out uid, gid and mode",
                access.mode
            );
        }
        Ok(())
    }

    /// The disk, once it is ready to be mounted.
    pub(super) async fn usable(&self, name: &AssetName) -> Result<Asset> {
        let mut view = self.get_unless_lost(name).await?;
        let disk = &view.disk;
        if disk.spec.access.form == Form::Block {
            refuse!(
                Reason::WrongState,
                "{} is a block device, which a container engine cannot mount; use `diskward disk publish`, and pass its path with --device",
                disk.at
            );
        }
        if disk.state == AssetState::Creating {
            self.join(disk.created_by.clone()).await?;
            view = self.get(name).await?;
        }
        Ok(view.into_ready()?)
    }

    /// An engine prunes every volume that it sees and does not use, so it may destroy
    /// only what it is known to have made.
    pub(super) async fn remove(&self, by: Caller, name: AssetName) -> Result<()> {
        // A Remove that the engine gave up on may have finished since.
        if self.lookup(&name).await?.is_none() && self.lost(&name).await.is_none() {
            return Ok(());
        }
        let view = self.get_unless_lost(&name).await?;
        if view.disk.annotations.get(MAKER) != Some(&by.maker_name(&self.engine.config())) {
            self.release_unused(by, &view).await?;
            tracing::info!(
                disk = %name,
                "kept a disk that {by} removed, since {by} on this node is not known to have made it; `diskward disk destroy {name}` destroys it"
            );
            return Ok(());
        }
        if !view.disk.protected {
            self.release_for_removal(&view).await?;
        }
        self.front.last_known.forget(&name);
        let if_volume_id = view.disk.backend_id;
        if_found(
            self.run(Request::DestroyDisk {
                name,
                if_volume_id,
                now: false,
            })
            .await,
        )
        .map(drop)
    }
}
