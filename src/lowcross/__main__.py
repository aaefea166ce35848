from lowcross.cli import main

raise SystemExit(main())
