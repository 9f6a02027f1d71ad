//! The steps that plans are made of, each with its undo.

use crate::{
    model::{
        Action, Asset, AssetId, AssetName, Copier, CreateDisk, HoldKind, HolderName, Map,
        OperationId, PublishDisk, Release, Request, Result, Sequence, SequenceStep, Terms,
        Transfer,
    },
    rules::{
        core::{Env, Start},
        volume::names::OWN_HOLDERS,
    },
};

pub struct Steps {
    /// Their ids start with this. The operation's own may be too long to add to.
    stem: OperationId,
    /// The first step is accepted with the plan, so what it makes has this id.
    first_made: AssetId,
    holder: HolderName,
    /// Free for a disk and for a snapshot.
    pub draft: AssetName,
    list: Vec<SequenceStep>,
}

impl Steps {
    pub fn new(env: &Env<'_>, verb: &str) -> Result<Self> {
        let stem = OperationId::generated(env.derive_id("steps"));
        let tag = stem.as_str().rsplit('-').next().unwrap_or_default();
        Ok(Self {
            holder: format!("{OWN_HOLDERS}{verb}-{tag}").parse()?,
            draft: format!("{verb}-{tag}").parse()?,
            first_made: AssetId(env.nonce),
            list: Vec::new(),
            stem,
        })
    }

    fn action(&self, prefix: &str, request: Request) -> Result<Action> {
        let id = Sequence::step_id(&self.stem, &format!("{prefix}{}", self.list.len() + 1))?;
        Ok(Action { id, request })
    }

    fn add(
        &mut self,
        request: Request,
        undo: Option<Request>,
        change: impl FnOnce(&mut SequenceStep),
    ) -> Result<()> {
        let mut step = SequenceStep::from(self.action("", request)?);
        step.undo = undo.map(|it| self.action("undo-", it)).transpose()?;
        change(&mut step);
        self.list.push(step);
        Ok(())
    }

    pub fn then(&mut self, request: Request) -> Result<()> {
        self.add(request, None, |_| ())
    }

    pub fn if_supported(&mut self, request: Request) -> Result<()> {
        self.add(request, None, |it| it.if_unsupported = Some(Vec::new()))
    }

    /// Gives the draft what `disk modify` has given the disk.
    pub fn modify_like(&mut self, disk: &Asset) -> Result<()> {
        let (name, parameters) = (self.draft.clone(), disk.mutable_parameters.clone());
        match parameters.is_empty() {
            true => Ok(()),
            false => self.if_supported(Request::ModifyDisk { name, parameters }),
        }
    }

    pub fn create(&mut self, disk: CreateDisk) -> Result<()> {
        let undo = Request::DestroyDisk {
            name: disk.name.clone(),
            if_volume_id: None,
            now: true,
        };
        self.add(Request::CreateDisk(disk), Some(undo), |_| ())
    }

    pub fn snapshot(&mut self, disk: &AssetName) -> Result<()> {
        let (name, disk, parameters) = (self.draft.clone(), disk.clone(), Map::new());
        let undo = Request::DestroySnapshot { name: name.clone() };
        self.add(
            Request::CreateSnapshot {
                name,
                disk,
                parameters,
            },
            Some(undo),
            |_| (),
        )
    }

    pub fn publish(&mut self, name: &AssetName, read_only: bool) -> Result<()> {
        let publish = PublishDisk {
            name: name.clone(),
            holder: self.holder.clone(),
            read_only,
            hold_kind: HoldKind::Lasting,
            dir: None,
            terms: Terms::default(),
        };
        self.add(
            Request::PublishDisk(publish),
            Some(self.release(name)),
            |_| (),
        )
    }

    pub fn unpublish(&mut self, name: &AssetName) -> Result<()> {
        self.then(self.release(name))
    }

    fn release(&self, name: &AssetName) -> Request {
        Request::UnpublishDisk {
            name: name.clone(),
            holder: self.holder.clone(),
            release: Release::All,
            member: None,
        }
    }

    pub fn copy(&mut self, disk: &AssetName, by: Copier) -> Result<()> {
        let (holder, disk) = (self.holder.clone(), disk.clone());
        self.then(Request::CopyData(Transfer { holder, disk, by }))
    }

    /// Gives the disk the draft's volume, and deletes its own unless the trash is to keep that.
    pub fn switch(mut self, env: &Env<'_>, disk: &AssetName) -> Result<Start> {
        let (draft, onto) = (self.draft.clone(), Some(disk.clone()));
        self.then(Request::CommitDraft { draft, onto })?;
        if env.catalog.trash_for.is_none() {
            let purge = Request::PurgeTrash {
                name: self.first_made.into(),
                if_due: false,
            };
            self.add(purge, None, |it| it.is_optional = true)?;
        }
        Ok(self.done())
    }

    /// Takes down all that the steps so far have set up.
    pub fn tidy_up(mut self) -> Result<Start> {
        let undos = Vec::from_iter(self.list.iter().rev().filter_map(|it| it.undo.clone()));
        for undo in undos {
            self.add(undo.request, None, |it| it.is_optional = true)?;
        }
        Ok(self.done())
    }

    pub fn done(self) -> Start {
        Start::Steps(self.list)
    }
}
