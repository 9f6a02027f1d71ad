# Installing and packaging. Included by the top-level Makefile.

# The built programs to install, and where the package goes.
FROM ?= $(TARGET)/release
OUT ?= $(TARGET)/dist

USR = $(DESTDIR)/usr
VERSION = $(lastword $(shell $(FROM)/diskward --version))
ARCH = $(shell dpkg --print-architecture)
GLIBC = $(lastword $(shell getconf GNU_LIBC_VERSION))
MAINTAINER ?= $(or $(shell git log -1 --format='%an <%ae>' 2>/dev/null),diskward maintainers)

.PHONY: dist deb stage test-install

dist: ## Build a Debian package, into target/dist
	$(CARGO) build --locked --release -p diskward -p fake-plugin
	$(MAKE) deb

# Lays out what is in FROM under DESTDIR, as any package would hold it.
stage:
	test -n "$(DESTDIR)"
	install -D -t $(USR)/bin $(FROM)/diskward $(FROM)/fake-csi-plugin
	install -D -m 644 -t $(USR)/lib/systemd/system provider/dist/diskward.service provider/dist/diskward-disk@.service
	install -D -m 644 -t $(USR)/share/diskward provider/dist/diskward.example.toml provider/dist/podman.conf provider/dist/alerts.yml provider/dist/dashboard.json provider/proto/diskward.proto
	install -D -m 644 -t $(USR)/share/doc/diskward README.md
	install -D -m 644 -t $(USR)/share/doc/diskward/docs docs/*.md
	install -m 644 LICENSE $(USR)/share/doc/diskward/copyright
	install -d $(USR)/share/bash-completion/completions $(USR)/share/zsh/vendor-completions $(USR)/share/fish/vendor_completions.d
	umask 022; $(FROM)/diskward completions bash > $(USR)/share/bash-completion/completions/diskward
	umask 022; $(FROM)/diskward completions zsh > $(USR)/share/zsh/vendor-completions/_diskward
	umask 022; $(FROM)/diskward completions fish > $(USR)/share/fish/vendor_completions.d/diskward.fish
	umask 022; $(FROM)/diskward man-pages $(USR)/share/man/man1
	gzip -9nf $(USR)/share/man/man1/diskward*.1

deb:
	rm -rf $(OUT)/root
	install -d $(OUT)/root $(OUT)/root/DEBIAN $(OUT)/root/etc/diskward
	$(MAKE) stage DESTDIR=$(OUT)/root
	strip $(OUT)/root/usr/bin/*
	printf '%s\n' 'Package: diskward' 'Version: $(VERSION)' 'Architecture: $(ARCH)' \
		"Maintainer: $(MAINTAINER)" 'Section: admin' 'Priority: optional' \
		'Depends: libc6 (>= $(GLIBC)), libgcc-s1, procps, init-system-helpers, mount, e2fsprogs' 'Recommends: xfsprogs, runc | crun, ca-certificates' \
		'Description: host for CSI storage plugins, without Kubernetes' \
		' Creates, mounts and destroys the volumes of any CSI driver for schedulers,' \
		' container engines and people, and never loses track of one. Its own driver' \
		' makes local disks with nothing to set up.' > $(OUT)/root/DEBIAN/control
	install -t $(OUT)/root/DEBIAN provider/dist/postinst provider/dist/prerm
	dpkg-deb --root-owner-group -Zgzip --build $(OUT)/root $(OUT)/diskward_$(VERSION)_$(ARCH).deb
	rm -rf $(OUT)/root

# Cargo would reuse the code that it generated for an earlier commit, so ours is cleaned first.
test-install: build ## Check `cargo install` of the last commit, from outside the checkout
	rm -rf $(TARGET)/installed
	$(CARGO) clean --locked --target-dir $(TARGET)/install-build -p csi-proto -p diskward -p fake-plugin
	cd / && $(CARGO) install --locked --debug --git file://$(CURDIR) \
		--root $(abspath $(TARGET))/installed --target-dir $(abspath $(TARGET))/install-build diskward fake-plugin
	INSTALLED_BIN=$(abspath $(TARGET))/installed/bin $(CARGO) test --locked --workspace --test system install::
